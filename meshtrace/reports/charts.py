"""The shapes of the page's two charts: a schedule's time line, and an estimate's step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.ir import KINDS, Collective
from meshtrace.ir.cost import bytes_sent, format_bytes
from meshtrace.ir.estimates import Estimate, RankEstimate, Span
from meshtrace.ir.notation import format_origin
from meshtrace.reports.estimate_text import format_seconds

WIDTH = 1130
_PALETTE = "3b76d9 e0662b 1fa187 9b59d0 c9a100 b5494f 5aa9c9 7d9b2f 777777 d45fa5 8a6a4f"
_KIND_COLOURS = {kind: f"#{colour}" for kind, colour in zip(KINDS, _PALETTE.split(), strict=True)}
_STREAM_COLOURS = {
    "forward": "#3b76d9",
    "backward": "#1fa187",
    "update": "#9b59d0",
    "communication": "#e0662b",
}
#: Past this, a bar stands for the largest of several neighbours.
_MAX_BARS = 2000
_MAX_STREAMS = 12


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "start"


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    tip: str
    link: str | None = None


@dataclass
class Chart:
    left: int
    height: int
    #: The colour of each thing that a bar can stand for.
    key: Mapping[str, str]
    #: The top and the height of each lane.
    lanes: list[tuple[int, int]] = field(default_factory=list)
    #: The CSS class and the outline of each path.
    paths: list[tuple[str, str]] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)


def timeline(
    calls: Sequence[Collective], mesh: Mapping[str, int], anchor: Callable[[Collective], str]
) -> Chart:
    """Return a lane for each mesh axis, with a bar for each collective."""
    left, top, lane_height = 70, 20, 46
    lanes = [*mesh, "(other)"] if any(call.ranks for call in calls) else [*mesh]
    chart = Chart(
        left, top + len(lanes) * lane_height, {c.kind: _KIND_COLOURS[c.kind] for c in calls}
    )
    for number, lane in enumerate(lanes):
        chart.lanes.append((top + number * lane_height, lane_height - 4))
        chart.labels.append(Label(0, top + number * lane_height + 26, lane[:10]))

    step, labelled = (WIDTH - left) / len(calls), -math.inf
    for index, call in enumerate(calls):
        x = left + index * step
        if (index == 0 or call.phase != calls[index - 1].phase) and x - labelled > 80:
            chart.labels.append(Label(min(x, WIDTH - 70), 12, f"▸ {call.phase}"))
            labelled = x

    sizes = [bytes_sent(call, mesh) or 0 for call in calls]
    most, each = max(sizes) or 1, math.ceil(len(calls) / _MAX_BARS)
    for start in range(0, len(calls), each):
        batch = sorted(range(start, min(start + each, len(calls))), key=sizes.__getitem__)
        largest = {lane: index for index in batch for lane in calls[index].axes or lanes[-1:]}
        for lane, index in largest.items():
            call, height = calls[index], 4 + (lane_height - 8) * math.sqrt(sizes[index] / most)
            y = top + (lanes.index(lane) + 1) * lane_height - 4 - height
            tip = f"{index + 1}: {call}, {format_bytes(sizes[index])}\n{format_origin([call])}"
            width, colour = min(0.85 * step * each, 40), _KIND_COLOURS[call.kind]
            chart.bars.append(Bar(left + start * step, y, width, height, colour, tip, anchor(call)))
    return chart


def estimate_chart(kind: RankEstimate, estimate: Estimate) -> Chart:
    """Return the live memory over the step, above a lane for each stream."""
    left, floor, lane_height = 90, 166, 26
    lanes = list(dict.fromkeys(("compute", *(span.stream for span in kind.spans))))[:_MAX_STREAMS]
    bottom = floor + 20 + len(lanes) * lane_height
    chart = Chart(left, bottom + 6, _STREAM_COLOURS)
    _draw_memory(chart, kind, estimate.capacity_bytes, floor, height=150)
    end = Label(WIDTH, bottom, format_seconds(estimate.step_seconds), "end")
    chart.labels += (Label(left, bottom, "0"), end)

    scale = (WIDTH - left) / (estimate.step_seconds or 1)
    for number, lane in enumerate(lanes):
        top = floor + 8 + number * lane_height
        chart.lanes.append((top, lane_height - 4))
        chart.labels.append(Label(0, top + 15, lane[:13]))
        for group in _within_a_pixel([span for span in kind.spans if span.stream == lane], scale):
            span = max(group, key=lambda each: each.end - each.start)
            colour = _STREAM_COLOURS[span.phase if lane == "compute" else "communication"]
            tip = f"{span.name}, {format_seconds(span.end - span.start)}\n{span.source or ''}"
            x, width = left + group[0].start * scale, (group[-1].end - group[0].start) * scale
            chart.bars.append(Bar(x, top, max(width, 0.3), lane_height - 4, colour, tip))
    return chart


def _draw_memory(chart: Chart, kind: RankEstimate, capacity: int, floor: int, height: int) -> None:
    """Draw the live memory and its limits.

    A limit is drawn only if the curve would still be seen beneath it.
    """
    limits = {"peak": kind.peak_bytes, "reserved": kind.reserved_bytes, "capacity": capacity}
    limits = {name: size for name, size in limits.items() if size <= 4 * kind.peak_bytes}
    scale, step = (
        height / (max(limits.values()) or 1),
        (WIDTH - chart.left) / (len(kind.memory) or 1),
    )
    curve = "".join(f"V{floor - size * scale:.1f}h{step:.3f}" for size in kind.memory)
    chart.paths.append(("memory", f"M{chart.left} {floor}{curve}V{floor}Z"))
    chart.labels.append(Label(0, floor - 4, "live memory"))
    for number, (name, size) in enumerate(limits.items()):
        x, y = chart.left + 4 + 140 * number, floor - size * scale
        chart.paths.append(("limit", f"M{chart.left} {y:.1f}H{WIDTH}"))
        chart.labels.append(Label(x, y - 3, f"{name} {format_bytes(size)}"))


def _within_a_pixel(spans: Sequence[Span], scale: float) -> list[list[Span]]:
    """Group neighbours of one phase that are too narrow to be bars of their own."""
    groups: list[list[Span]] = []
    for span in spans:
        first = groups[-1][0] if groups else None
        if first and first.phase == span.phase and (span.end - first.start) * scale < 1:
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups
