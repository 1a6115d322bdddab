"""``rank-mismatch`` and ``deadlock``."""

from collections.abc import Iterable, Sequence

from meshtrace.graph_checks.agreement import Deadlock, Mismatch
from meshtrace.graph_checks.matching import SplitsDiffer
from meshtrace.ir import Collective, Finding
from meshtrace.ir.collective import format_group
from meshtrace.ir.notation import format_origin
from meshtrace.ir.words import name_ranks, plural
from meshtrace.reports.wording.base import word

_MAX_ROWS = 8


def _table(rows: Iterable[tuple[Sequence[int], Sequence[str]]]) -> list[str]:
    """Ranks on the left, what they do on the right."""
    rows = list(rows)
    labels = [name_ranks(ranks) for ranks, _ in rows[:_MAX_ROWS]]
    width = min(max(map(len, labels)), 24)
    lines = [
        f"  {'' if number else label:<{width}}  {line}"
        for label, (_, text) in zip(labels, rows, strict=False)
        for number, line in enumerate(filter(None, text))
    ]
    return lines + [f"  and {len(rows) - _MAX_ROWS} more"] * (len(rows) > _MAX_ROWS)


def _shown(call: Collective, before: str = "") -> tuple[str, str]:
    return f"{before}{call.phase} {call}", format_origin([call])


@word.register
def mismatch(problem: Mismatch) -> Finding:
    first, aspect, hints = problem.first, problem.aspect, []
    if isinstance(aspect, SplitsDiffer):
        sent = f"rank {aspect.sender} sends {aspect.sent} elements to rank {aspect.receiver}"
        what = f"ranks differ in splits ({sent}, which expects {aspect.expected})"
        hints.append("  Fake ranks cannot exchange split sizes; if yours do, trace with --real.")
    else:
        what = f"ranks differ in {aspect}" if aspect else "a rank is missing"
    noun = "transfer" if first.kind in ("send", "recv") else "call"
    headline = f"{what} at {noun} {problem.number + 1} over {format_group(first)}"
    ended = [f"no matching call: it ends after {plural(problem.number, 'call')} here"]
    rows = ((sorted(ranks), _shown(call) if call else ended) for call, ranks in problem.calls)
    return Finding.of(
        "rank-mismatch",
        "\n".join([headline, *_table(rows), *hints]),
        ranks={rank for _, ranks in problem.calls for rank in ranks},
        source=first.source,
    )


@word.register
def deadlock(problem: Deadlock) -> Finding:
    ranks = list(problem.circle)
    rows = (
        ([rank], _shown(problem.circle[rank], f"waits for rank {peer} in "))
        for rank, peer in zip(ranks, [*ranks[1:], ranks[0]], strict=True)
    )
    headline = f"{name_ranks(sorted(ranks))} wait for each other in a circle"
    if len(ranks) == 1:
        headline = f"rank {ranks[0]} waits for itself"
    message = "\n".join([headline, *_table(rows)])
    return Finding.of("deadlock", message, ranks=ranks, source=problem.circle[ranks[0]].source)
