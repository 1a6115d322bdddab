"""Traces and findings as plain lines. ``terminal`` adds the colour."""

from collections.abc import Iterator

from meshtrace.ir import Finding, Trace
from meshtrace.ir.notation import (
    format_mesh,
    format_origin,
    format_ranks,
    format_schedule,
    name_ranks,
    one_line,
    plural,
)


def finding_lines(finding: Finding, trace: Trace) -> list[str]:
    headline, *detail = finding.message.split("\n")
    place = []
    if finding.source and finding.source not in finding.message:
        place.append(f"at {finding.source}")
    if finding.severity == "warning" and finding.ranks not in ((), trace.traced_ranks):
        place.append(f"on {name_ranks(finding.ranks)}")
    lines = [f"{finding.code}  {trace.program}: {headline}"]
    return list(map(one_line, [*lines, *(["  " + " ".join(place)] if place else []), *detail]))


def findings_text(trace: Trace) -> str:
    return "\n".join(line for finding in trace.findings for line in finding_lines(finding, trace))


def traced_ranks(trace: Trace) -> str:
    return f"ranks {format_ranks(trace.traced_ranks)} of {trace.world_size:,} traced"


def status_line(trace: Trace, status: str) -> str:
    count = max((len(schedule.collectives) for schedule in trace.schedules), default=0)
    return one_line(
        f"{status}  {trace.program}: {plural(count, 'collective')}, {traced_ranks(trace)}"
    )


def trace_lines(trace: Trace) -> Iterator[str]:
    yield one_line(f"{trace.program}  mesh {format_mesh(trace.mesh)}, {traced_ranks(trace)}")
    for schedule in trace.schedules:
        yield ""
        yield f"{name_ranks(schedule.ranks)}: {plural(len(schedule.collectives), 'collective')}"
        if schedule.collectives:
            yield from format_schedule(schedule.collectives, format_origin)


def graph_lines(trace: Trace) -> Iterator[str]:
    for graph in trace.graphs or ():
        yield ""
        where = f" ({graph.source})" if graph.source else ""
        yield one_line(
            f"{graph.kind} graph of region {graph.region}{where}, {name_ranks(graph.ranks)}"
        )
        yield from (f"  {one_line(line)}" for line in graph.text.split("\n"))
