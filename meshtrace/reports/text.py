"""Traces and findings as plain lines. ``terminal`` adds the colour."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from meshtrace.ir import PHASES, Finding, Schedule, Trace
from meshtrace.ir.cost import Costs, format_bytes
from meshtrace.ir.notation import explain_steps
from meshtrace.ir.words import format_mesh, name_ranks, one_line, plural

_TOP_MODULES = 8


def finding_lines(finding: Finding, trace: Trace) -> list[str]:
    headline, *detail = finding.message.split("\n")
    place = []
    if finding.source and finding.source not in finding.message:
        place.append(f"at {finding.source}")
    says_ranks = finding.severity == "error" and finding.code != "budget"
    if not says_ranks and finding.ranks not in ((), trace.traced_ranks):
        place.append(f"on {name_ranks(finding.ranks)}")
    lines = [f"{finding.code}  {trace.program}: {headline}"]
    return list(map(one_line, [*lines, *(["  " + " ".join(place)] if place else []), *detail]))


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")


def findings_text(trace: Trace) -> str:
    ordered = errors_first(trace.findings)
    return "\n".join(line for finding in ordered for line in finding_lines(finding, trace))


def traced_ranks(trace: Trace) -> str:
    return (
        f"{name_ranks(trace.traced_ranks)} of {trace.world_size:,} traced"
        + f", backend {trace.backend}" * bool(trace.backend)
    )


def status_line(trace: Trace, status: str) -> str:
    count = max((len(schedule.of_step()) for schedule in trace.schedules), default=0)
    is_job = any(schedule.steps is not None for schedule in trace.schedules)
    calls = plural(count, "collective") + " a step" * is_job
    if trace.from_profiles:
        ranks = f"{name_ranks(trace.traced_ranks)} of {trace.world_size:,}"
        return one_line(f"{status}  {trace.program}: {calls}, from the profiles of {ranks}")
    if trace.from_dumps:
        ranks = f"{name_ranks(trace.traced_ranks)} of {trace.world_size:,}"
        return one_line(f"{status}  {trace.program}: read the dumps of {ranks}")
    return one_line(f"{status}  {trace.program}: {calls}, {traced_ranks(trace)}")


def title_line(trace: Trace, status: str) -> str:
    on = f" on {trace.estimate.hardware}" if trace.estimate else ""
    return one_line(
        f"{status}  {trace.program}{on}  mesh {format_mesh(trace.mesh)}, {traced_ranks(trace)}"
    )


def wrapped(lines: Iterable[str], width: int) -> Iterator[str]:
    """Wrap long lines, with an indent. A word, such as a path, is never broken."""
    for line in lines:
        if len(line) <= width:
            yield line
        else:
            margin = " " * (len(line) - len(line.lstrip()) + 2)
            yield from textwrap.wrap(
                line,
                width,
                subsequent_indent=margin,
                break_long_words=False,
                break_on_hyphens=False,
            )


def columns(rows: Sequence[Sequence[str]], numeric: int) -> Iterator[str]:
    """Align rows in columns, the last ``numeric`` ones to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(width) if index >= len(row) - numeric else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield one_line("  " + "  ".join(cells)).rstrip()


def cost_lines(
    schedule: Schedule, trace: Trace, most_rows: int = 1 << 30, most_modules: int = _TOP_MODULES
) -> Iterator[str]:
    costs = Costs(schedule.of_step(), trace.mesh)
    sent = f"{format_bytes(costs.total.bytes)} sent by each"
    unknown = ", and more that depends on data" * costs.incomplete
    count = plural(costs.total.calls, "collective")
    when = "" if schedule.steps is None else f" in step {schedule.steps}"
    yield f"{name_ranks(schedule.ranks)}: {count}{when}, {sent}{unknown}"
    if not costs.total.calls:
        return
    phases = PHASES[: 2 if schedule.steps is None else 3]
    rows = [("over", "kind", *phases, "calls", "sent")]
    table = costs.by("axis", "kind", "phase")
    for (axis,), total in costs.by("axis").items():
        kinds = {
            kind: cost for (own, kind), cost in costs.by("axis", "kind").items() if own == axis
        }
        for kind, cost in kinds.items():
            parts = (table.get((axis, kind, phase)) for phase in phases)
            sizes = (format_bytes(each.bytes) if each else "-" for each in parts)
            rows.append((axis, kind, *sizes, f"{cost.calls:,}", format_bytes(cost.bytes)))
        if len(kinds) > 1:
            gaps = [""] * len(phases)
            rows.append((axis, "all", *gaps, f"{total.calls:,}", format_bytes(total.bytes)))
    yield from columns(rows[: most_rows + 1], len(phases) + 2)
    if len(rows) > most_rows + 1:
        yield f"  and {plural(len(rows) - most_rows - 1, 'smaller row')}"
    modules = list(costs.by("module").items())
    if any(name for (name,), _ in modules):
        yield ""
        yield from columns(
            [("module", "calls", "sent")]
            + [
                (name or "(top level)", f"{c.calls:,}", format_bytes(c.bytes))
                for (name,), c in modules[:most_modules]
            ],
            2,
        )
        if len(modules) > most_modules:
            yield f"  and {plural(len(modules) - most_modules, 'smaller module')}"


def trace_lines(trace: Trace) -> Iterator[str]:
    for schedule in trace.schedules:
        yield ""
        yield from cost_lines(schedule, trace)
        if schedule.collectives:
            yield ""
            yield from explain_steps(schedule.collectives, schedule.steps)


def stand_in_lines(trace: Trace) -> list[str]:
    return [one_line(f"note  {trace.program}: {each}") for each in trace.stand_ins]


def reach_lines(trace: Trace) -> list[str]:
    """Return how far a job was followed, and what it met on the way."""
    if trace.resumed is not None:
        return [one_line(f"note  {trace.program}: it {trace.resumed}")]
    if trace.reached is None:
        return []
    end = "ended" if trace.reached.ended else "did not reach its end"
    line = f"followed to step {trace.reached.step:,}: {', '.join([*map(str, trace.met), end])}"
    if not (trace.reached.ended or trace.stopped_by or trace.met):
        line = f"stopped after step {trace.reached.step:,}"
    why = f" ({trace.stopped_by})" if trace.stopped_by else ""
    notes = [line + why]
    if trace.skipped_stages:
        notes.append(
            f"the later rounds of the loop at {trace.skipped_stages} were not run. To check them, "
            "make the first ones shorter."
        )
    notes += (
        f"{each}. To check it, raise --until past that step, or make it come sooner."
        for each in trace.unreached
    )
    return [one_line(f"note  {trace.program}: {each}") for each in notes]


def graph_lines(trace: Trace) -> Iterator[str]:
    for graph in trace.graphs or ():
        yield ""
        where = f" ({graph.source})" if graph.source else ""
        yield one_line(
            f"{graph.kind} graph of region {graph.region}{where}, {name_ranks(graph.ranks)}"
        )
        yield from (f"  {one_line(line)}" for line in graph.text.split("\n"))
