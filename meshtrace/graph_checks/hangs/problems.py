"""``rank-mismatch`` and ``deadlock``."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from meshtrace.graph_checks.hangs.matching import WITH_PAIRS, Aspect, SplitsDiffer
from meshtrace.ir import Collective, Finding
from meshtrace.ir.collective import format_group, format_in_full
from meshtrace.ir.finding import Problem, Stuck
from meshtrace.ir.notation import format_origin
from meshtrace.ir.words import name_ranks, plural

_MAX_ROWS = 8
_NCCL_ORDER = "  NCCL has no tags: transfers meet in their order"
_NCCL_FIRST_CALL = (
    "  The first call on an NCCL communicator blocks until all its ranks have come, even if it is "
    "asynchronous."
)
_NCCL_QUEUES = (
    "  On NCCL a call runs only after those before it on its communicator. Transfers that must "
    "run together go in one batch_isend_irecv."
)


class GroupMade(NamedTuple):
    """A call that makes a group."""

    ranks: tuple[int, ...]
    source: str | None


def _table(rows: Iterable[tuple[Sequence[int], Sequence[str]]]) -> list[str]:
    """Return lines with ranks on the left, and what they do on the right."""
    rows = list(rows)
    labels = [name_ranks(ranks) for ranks, _ in rows[:_MAX_ROWS]]
    width = min(max(map(len, labels)), 24)
    lines = [
        f"  {'' if number else label:<{width}}  {line}"
        for label, (_, text) in zip(labels, rows, strict=False)
        for number, line in enumerate(filter(None, text))
    ]
    return lines + [f"  and {len(rows) - _MAX_ROWS} more"] * (len(rows) > _MAX_ROWS)


def _shown(call: Collective, has_steps: bool, before: str = "") -> tuple[str, str]:
    when = f"step {call.step:,} {call.phase}" if call.step else "set-up"
    return f"{before}{when if has_steps else call.phase} {format_in_full(call)}", format_origin(
        [call]
    )


@dataclass(frozen=True, slots=True)
class Mismatch(Problem):
    #: How many calls of the queue went well before this one.
    number: int
    first: Collective
    #: None if the calls fit, and a rank is missing.
    aspect: Aspect | None
    #: Each distinct call with the ranks that make it. None stands for having ended.
    calls: Sequence[tuple[Collective | None, set[int]]]
    #: Whether the calls are those of a job.
    has_steps: bool
    #: False if steps were left out before it, so that ``number`` tells nothing.
    is_counted: bool = True

    code = "rank-mismatch"

    def finding(self) -> Finding:
        first, aspect, hints = self.first, self.aspect, []
        if isinstance(aspect, SplitsDiffer):
            sent = f"rank {aspect.sender} sends {aspect.sent} elements to rank {aspect.receiver}"
            what = f"ranks differ in splits ({sent}, which expects {aspect.expected})"
            hints.append("  If the sizes come from ranks that were not traced, trace with --real.")
        else:
            what = f"ranks differ in {aspect}" if aspect else "a rank is missing"
        noun = "transfer" if first.kind in ("send", "recv") else "call"
        if noun == "transfer" and first.backend in WITH_PAIRS:
            hints.append(f"{_NCCL_ORDER}, and one in a batch meets only another in a batch.")
        elif noun == "transfer" and first.backend != "gloo":
            hints.append(f"{_NCCL_ORDER}.")
        headline = f"{what} at {noun} {self.number + 1} over {format_group(first)}"
        ended = [f"no matching call: it ends after {plural(self.number, 'call')} here"]
        if not self.is_counted:
            headline = f"{what} at a {noun} over {format_group(first)} in step {first.step:,}"
            ended = ["no matching call: it ends without one"]
        rows = (
            (sorted(ranks), _shown(call, self.has_steps) if call else ended)
            for call, ranks in self.calls
        )
        stuck = [Stuck(tuple(sorted(ranks)), call) for call, ranks in self.calls]
        return _hang(self.code, [headline, *_table(rows), *hints], stuck, first.source)


@dataclass(frozen=True, slots=True)
class GroupsDiffer(Problem):
    #: How many calls of ``new_group`` were alike before this one.
    number: int
    #: Each distinct call with the ranks that make it. None stands for making no more.
    calls: Sequence[tuple[GroupMade | None, list[int]]]

    code = "rank-mismatch"

    def finding(self) -> Finding:
        def shown(call: GroupMade | None) -> list[str]:
            if call is None:
                return [f"no such call: it makes only {plural(self.number, 'group')}"]
            return [f"new_group of {name_ranks(call.ranks)}", call.source or ""]

        lines = [
            f"ranks differ in group {self.number + 1} that they make",
            *_table((ranks, shown(call)) for call, ranks in self.calls),
            "  Every rank must make every group, in the same order, even one that it is not in.",
        ]
        return _about_groups(self.code, lines, self.calls)


@dataclass(frozen=True, slots=True)
class SplitMissed(Problem):
    """The members of a communicator do not split it together."""

    parent: Sequence[int]
    #: How many splits went well before this one.
    number: int
    #: Each distinct part with the ranks that take it. None stands for taking none.
    calls: Sequence[tuple[GroupMade | None, list[int]]]

    code = "rank-mismatch"

    def finding(self) -> Finding:
        def shown(call: GroupMade | None) -> list[str]:
            if call is None:
                return [f"no such split: it takes part in only {self.number}"]
            what = f"a group of {name_ranks(call.ranks)}" if call.ranks else "no group"
            return [f"splits off {what}", call.source or ""]

        lines = [
            f"ranks differ in split {self.number + 1} of the group of {name_ranks(self.parent)}",
            *_table((ranks, shown(call)) for call, ranks in self.calls),
            "  A split needs every rank of that group. With device_id, and always from torch 2.15, "
            "new_group is one too, even with use_local_synchronization.",
        ]
        return _about_groups(self.code, lines, self.calls)


@dataclass(frozen=True, slots=True)
class NeverJoined(Problem):
    """A group's first call, for which some members never come to make the communicator."""

    rank: int
    call: Collective
    absent: Sequence[int]
    has_steps: bool

    code = "deadlock"

    def finding(self) -> Finding:
        rows = [
            ([self.rank], _shown(self.call, self.has_steps)),
            (self.absent, ["no call on this group's communicator"]),
        ]
        lines = [
            f"the first call over {format_group(self.call)} waits for {name_ranks(self.absent)}",
            *_table(rows),
            f"{_NCCL_FIRST_CALL} Let all members make an all_reduce first.",
        ]
        stuck = [Stuck((self.rank,), self.call), Stuck(tuple(self.absent), None)]
        return _hang(self.code, lines, stuck, self.call.source)


@dataclass(frozen=True, slots=True)
class Deadlock(Problem):
    #: Each rank waits in its call for the next rank, and the last one for the first.
    circle: Sequence[tuple[int, Collective]]
    #: Whether the calls are those of a job.
    has_steps: bool
    #: Whether one of the calls waits for its communicator to be made.
    has_first_call: bool

    code = "deadlock"

    def finding(self) -> Finding:
        ranks, calls = zip(*self.circle, strict=True)
        rows = (
            ([rank], _shown(call, self.has_steps, f"waits for rank {peer} in "))
            for rank, call, peer in zip(ranks, calls, [*ranks[1:], ranks[0]], strict=True)
        )
        headline = f"{name_ranks(sorted(set(ranks)))} wait for each other in a circle"
        if len(set(ranks)) == 1:
            headline = f"rank {ranks[0]} waits for itself"
        lines = [headline, *_table(rows)]
        if self.has_first_call:
            lines.append(_NCCL_FIRST_CALL)
        if any(call.backend != "gloo" and call.kind in ("send", "recv") for call in calls):
            lines.append(_NCCL_QUEUES)
        stuck = [Stuck((rank,), call) for rank, call in self.circle]
        return _hang(self.code, lines, stuck, calls[0].source)


@dataclass(frozen=True, slots=True)
class Stranded(Problem):
    """Ranks that were stopped in a call, since nobody was left to answer it."""

    ranks: Sequence[int]
    last: Collective | None
    has_steps: bool

    code = "deadlock"

    def finding(self) -> Finding:
        lines, last = ["a call waits for a peer that never answers"], self.last
        lines += _table([(self.ranks, _shown(last, self.has_steps) if last else ["no call"])])
        source = last.source if last else None
        return _hang(self.code, lines, [Stuck(tuple(self.ranks), last)], source)


def _hang(code: str, lines: Sequence[str], stuck: Sequence[Stuck], source: str | None) -> Finding:
    ranks = {rank for each in stuck for rank in each.ranks}
    finding = Finding.of(code, "\n".join(lines), ranks=ranks, source=source)
    return msgspec.structs.replace(finding, stuck=tuple(stuck[:_MAX_ROWS]))


def _about_groups(
    code: str, lines: Sequence[str], calls: Sequence[tuple[GroupMade | None, list[int]]]
) -> Finding:
    """Return a finding for all these ranks, at the first line that makes a group."""
    return Finding.of(
        code,
        "\n".join(lines),
        ranks=[rank for _, ranks in calls for rank in ranks],
        source=next(call.source for call, _ in calls if call),
    )
