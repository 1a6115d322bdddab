"""A trace as one HTML page. It has no script, loads nothing, and escapes all text."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib.resources import files

from meshtrace.ir import Collective, Finding, Schedule, Trace
from meshtrace.ir.collective import format_call, format_payload
from meshtrace.ir.cost import Costs, bytes_sent, format_bytes
from meshtrace.ir.modules import common_module
from meshtrace.ir.notation import explain_steps, format_cause, format_members, place_of
from meshtrace.ir.words import format_mesh, name_ranks, plural
from meshtrace.reports import text
from meshtrace.reports.estimate_page import estimate_section
from meshtrace.reports.timeline import timeline

_MAX_ROWS = 2000
_MAX_SCHEDULES = 16
_COMMUNICATION = re.compile(
    r"c10d|_dtensor\.shard|symm_mem|= (meshtrace\.)?redistribute\(|full_tensor\("
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

#: Gives the text of a line such as ``model.py:41``, or nothing.
SourceText = Callable[[str], str]


def page(sections: Sequence[str], title: str) -> str:
    style = files(__package__).joinpath("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>meshtrace: {escape(title)}</title><style>{style}</style></head>\n"
        f"<body>{''.join(sections)}</body></html>\n"
    )


def section(
    trace: Trace, number: int, changes: Sequence[Finding] | None, source: SourceText
) -> str:
    """``changes`` are the differences from the golden; None if there is no golden."""
    version = f", torch {trace.torch}" if trace.torch else ""
    about = f"mesh {format_mesh(trace.mesh)}, {text.traced_ranks(trace)}{version}"
    parts = [f"<h1>{escape(trace.program)}</h1><div class=faint>{escape(about)}</div>"]
    if changes is not None:
        parts += ["<h2>Golden</h2>", _findings(changes, trace, "The collectives match the golden.")]
    parts += ["<h2>Findings</h2>", _findings(trace.findings, trace, "None.")]
    parts += (f"<p class=faint>Note: {escape(str(each))}.</p>" for each in trace.stand_ins)
    parts += estimate_section(trace.estimate) if trace.estimate else ()
    for index, schedule in enumerate(trace.schedules[:_MAX_SCHEDULES]):
        parts += _schedule(schedule, trace, f"p{number}s{index}", source)
    if more := trace.schedules[_MAX_SCHEDULES:]:
        parts.append(f"<p>{plural(len(more), 'more schedule')} not shown; see meshtrace trace.</p>")
    return "\n".join([*parts, *_graphs(trace)])


def _findings(findings: Sequence[Finding], trace: Trace, none: str) -> str:
    blocks = (
        f"<pre class={finding.severity}>"
        + escape("\n".join(text.finding_lines(finding, trace)))
        + "</pre>"
        for finding in findings
    )
    return "".join(blocks) or f"<div class=good>{none}</div>"


def _schedule(schedule: Schedule, trace: Trace, prefix: str, source: SourceText) -> Iterator[str]:
    calls = schedule.of_step()
    costs = Costs(calls, trace.mesh)
    headline = next(text.cost_lines(schedule, trace))
    yield f"<h2>{escape(headline[0].upper() + headline[1:])}</h2>"
    if schedule.steps is not None:
        steps = "\n".join(explain_steps(schedule.collectives, schedule.steps)[:_MAX_ROWS])
        yield f"<details><summary>The set-up and all steps</summary><pre>{escape(steps)}</pre>"
        yield "</details>"
    if not calls:
        return
    places: dict[object, list[Collective]] = defaultdict(list)
    for call in calls:
        places[place_of(call)].append(call)
    anchors = {place: f"{prefix}c{index}" for index, place in enumerate(places)}
    yield timeline(calls, trace.axis_sizes, lambda call: anchors[place_of(call)])
    yield f"<div class=pair>{_bars(costs, 'module')}{_bars(costs, 'axis', 'kind', 'phase')}</div>"
    yield "<h3>Collectives, in the order of their first run</h3><table class=calls>"
    yield "<tr><th>phase<th>collective<th class=number>runs"
    yield "<th class=number>sent<th>cause and source"
    for place, same in list(places.items())[:_MAX_ROWS]:
        yield _row(same, anchors[place], trace, source)
    yield "</table>"
    if len(places) > _MAX_ROWS:
        yield f"<p>{len(places) - _MAX_ROWS:,} more are not shown; see meshtrace trace.</p>"


def _bars(costs: Costs, *keys: str) -> str:
    rows = list(costs.by(*keys).items())[:24]
    most = max(cost.bytes for _, cost in rows) or 1
    lines = (
        f"<tr><td><code>{escape(' '.join(names) or '(top level)')}</code>"
        f"<td class=number>{format_bytes(cost.bytes)}"
        f'<td width="28%"><div class=bar style="width:{100 * cost.bytes / most:.1f}%"></div>'
        for names, cost in rows
    )
    return f"<div><h3>Bytes by {', '.join(keys)}</h3><table>{''.join(lines)}</table></div>"


def _row(calls: Sequence[Collective], anchor: str, trace: Trace, source: SourceText) -> str:
    call, module = calls[0], common_module(each.module for each in calls)
    where = " ".join(filter(None, [call.source, module and f"in {module}"]))
    sent = bytes_sent(call, trace.mesh)
    members = "\n".join(format_members(calls))
    return (
        f"<tr id={anchor}><td class=number>{call.phase}"
        f"<td><code><b>{escape(format_call(call))}</b><br>{escape(format_payload(call))}</code>"
        f"<td class=number>{len(calls):,}"
        f"<td class=number>{'?' if sent is None else format_bytes(sent * len(calls))}"
        f"<td>{escape(format_cause(call.cause) or 'cause not known')}"
        f"<br><span class=faint>{escape(where)}</span>"
        f"<br><code>{escape(source(call.source or ''))}</code>"
    ) + f"<pre>{escape(members)}</pre>" * bool(members)


def _graphs(trace: Trace) -> Iterator[str]:
    yield "<h2>Graphs</h2>"
    if not trace.graphs:
        yield "None: nothing was compiled, or the trace was saved without --graphs."
    for graph in sorted(trace.graphs or (), key=lambda graph: graph.region):
        lines = [(escape(line), _COMMUNICATION.search(line)) for line in graph.text.split("\n")]
        marked = sum(bool(found) for _, found in lines)
        title = f"region {graph.region}, {graph.kind}, {name_ranks(graph.ranks)}"
        about = f"{graph.source or ''}, {plural(len(lines), 'line')}, {marked:,} marked".lstrip(
            ", "
        )
        body = "\n".join(f"<mark>{line}</mark>" if found else line for line, found in lines)
        yield (
            f"<details><summary>{escape(title)} <span class=faint>{escape(about)}</span></summary>"
            f"<pre>{body}</pre></details>"
        )
