"""Traces as one HTML page, which has no script and loads nothing. Its templates escape all text."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from meshtrace.estimating.problems import format_place
from meshtrace.ir import Collective, Finding, Schedule, Trace
from meshtrace.ir.collective import format_call, format_payload
from meshtrace.ir.cost import Costs, bytes_sent, format_bytes
from meshtrace.ir.estimates import Estimate, RankEstimate
from meshtrace.ir.modules import common_module
from meshtrace.ir.notation import explain_steps, format_cause, format_line, format_members, place_of
from meshtrace.ir.words import format_mesh, name_ranks, plural
from meshtrace.reports import text
from meshtrace.reports.charts import WIDTH, estimate_chart, timeline
from meshtrace.reports.estimate_text import doubt_lines, format_seconds, headlines, rank_lines
from meshtrace.reports.hang_view import columns_of
from meshtrace.reports.run_chart import run_chart

_MAX_ROWS, _MAX_SCHEDULES, _MAX_SHARES, _MAX_HANGS = 2000, 16, 24, 4
_COMMUNICATION = re.compile(
    r"c10d|_dtensor\.shard|symm_mem|= (meshtrace\.)?redistribute\(|full_tensor\("
)

#: Gives the text of a line such as ``model.py:41``, or nothing.
SourceText = Callable[[str], str]
#: What a template shows, by the names that it uses.
Context = dict[str, Any]


def page(sections: Sequence[Context]) -> str:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals["WIDTH"] = WIDTH
    templates.filters.update(
        bytes=format_bytes,
        call=format_call,
        cause=format_cause,
        line=format_line,
        number="{:,}".format,
        payload=format_payload,
        plural=plural,
        ranks=name_ranks,
    )
    return templates.get_template("page.html").render(sections=sections).lstrip() + "\n"


def section(
    trace: Trace, number: int, changes: Sequence[Finding] | None, source: SourceText
) -> Context:
    """Return what the page shows of one trace.

    ``changes`` are the differences from the golden. They are None if there is no golden.
    """

    def blocks(findings: Sequence[Finding]) -> list[tuple[str, str]]:
        return [(each.severity, "\n".join(text.finding_lines(each, trace))) for each in findings]

    version = f", torch {trace.torch}" if trace.torch else ""
    schedules = enumerate(trace.schedules[:_MAX_SCHEDULES])
    return {
        "trace": trace,
        "about": f"mesh {format_mesh(trace.mesh)}, {text.traced_ranks(trace)}{version}",
        "reach": text.reach_lines(trace),
        "verdict": "FAILED" if trace.errors else "changed" if changes else "ok",
        "run": run_chart(trace),
        "hangs": [columns_of(each, trace) for each in trace.findings if each.stuck][:_MAX_HANGS],
        "source": source,
        "changes": None if changes is None else blocks(changes),
        "findings": blocks(trace.findings),
        "estimate": trace.estimate and _estimate(trace, trace.estimate),
        "schedules": [_schedule(each, trace, f"p{number}s{n}", source) for n, each in schedules],
        "graphs": [
            (graph, [(line, _COMMUNICATION.search(line)) for line in graph.text.split("\n")])
            for graph in sorted(trace.graphs or (), key=lambda graph: graph.region)
        ],
    }


def _estimate(trace: Trace, estimate: Estimate) -> Context:
    ranks = estimate.ranks[:_MAX_SCHEDULES]
    return {
        "hardware": estimate.hardware,
        "headlines": headlines(trace),
        "doubts": doubt_lines([estimate]),
        "ranks": [(list(rank_lines(k)), estimate_chart(k, estimate), _bars(k)) for k in ranks],
    }


def _bars(kind: RankEstimate) -> dict[str, list[tuple[str, str, float]]]:
    tables = {
        "Memory at the peak, by module": (kind.bytes_by_module, lambda n: format_bytes(int(n))),
        "Compute by module": (kind.seconds_by_module, format_seconds),
        "Compute by kernel": (kind.seconds_by_kernel, format_seconds),
    }
    return {
        title: [
            (e.name, show(e.amount), 100 * e.amount / max(s.amount for s in shares))
            for e in shares
            if e.amount
        ]
        for title, (shares, show) in tables.items()
        if shares
    }


def _schedule(schedule: Schedule, trace: Trace, prefix: str, source: SourceText) -> Context:
    calls, headline = schedule.of_step(), next(text.cost_lines(schedule, trace))
    places: dict[object, list[Collective]] = defaultdict(list)
    for call in calls:
        places[place_of(call)].append(call)
    anchors = {place: f"{prefix}c{index}" for index, place in enumerate(places)}
    shown = list(places.items())[:_MAX_ROWS]
    steps = [] if schedule.steps is None else explain_steps(schedule.collectives, schedule.steps)
    costs = Costs(calls, trace.mesh)
    return {
        "headline": headline[0].upper() + headline[1:],
        "steps": "\n".join(steps[:_MAX_ROWS]),
        "timeline": calls and timeline(calls, trace.axis_sizes, lambda c: anchors[place_of(c)]),
        "costs": {keys: _shares(costs, keys) for keys in (("module",), ("axis", "kind", "phase"))},
        "rows": [_row(same, anchors[place], trace, source) for place, same in shown],
        "left_out": len(places) - len(shown),
    }


def _shares(costs: Costs, keys: Sequence[str]) -> list[tuple[str, int, float]]:
    rows = list(costs.by(*keys).items())[:_MAX_SHARES]
    most = max((cost.bytes for _, cost in rows), default=0) or 1
    return [(" ".join(names), cost.bytes, 100 * cost.bytes / most) for names, cost in rows]


def _row(calls: Sequence[Collective], anchor: str, trace: Trace, source: SourceText) -> Context:
    call, sent = calls[0], bytes_sent(calls[0], trace.mesh)
    return {
        "anchor": anchor,
        "call": call,
        "runs": len(calls),
        "sent": sent and sent * len(calls),
        "place": format_place(common_module(each.module for each in calls), format_line(call)),
        "source": source(call.source or ""),
        "members": "\n".join(format_members(calls)),
    }
