"""An estimate as a part of the HTML page: memory over the step, above a lane for each stream."""

from collections.abc import Iterator, Sequence
from html import escape

from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Estimate, RankEstimate, Span
from meshtrace.reports.estimate_text import doubt_lines, format_seconds, headlines, rank_lines

_WIDTH, _LEFT, _TOP, _CHART, _LANE = 1130, 90, 16, 150, 26
_MAX_KINDS, _MAX_LANES = 16, 12
_PHASES = {"forward": "#3b76d9", "backward": "#1fa187", "update": "#9b59d0"}
_COMMUNICATION = "#e0662b"


def estimate_section(estimate: Estimate) -> Iterator[str]:
    yield f"<h2>Estimate on {escape(estimate.hardware)}</h2>"
    yield _block([*headlines(estimate)])
    yield f"<div class=faint>{'<br>'.join(map(escape, doubt_lines([estimate])))}</div>"
    colours = {**_PHASES, "communication": _COMMUNICATION}
    key = "".join(f'<span class=key style="background:{c}"></span>{k}' for k, c in colours.items())
    for kind in estimate.ranks[:_MAX_KINDS]:
        title, *lines = rank_lines(kind)
        yield f"<h3>{escape(title)}</h3>{_chart(kind, estimate)}"
        yield f"<div class=faint>A gap in the compute lane is a wait.{key}</div>{_block(lines)}"


def _block(lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    return f"<pre>{escape(text)}</pre>"


def _chart(kind: RankEstimate, estimate: Estimate) -> str:
    lanes = list(dict.fromkeys(("compute", *(span.stream for span in kind.spans))))[:_MAX_LANES]
    scale = (_WIDTH - _LEFT) / (estimate.step_seconds or 1)
    shapes = list(_memory(kind, estimate.capacity_bytes))
    for number, lane in enumerate(lanes):
        top = _TOP + _CHART + 8 + number * _LANE
        shapes.append(
            f"<rect class=lane x={_LEFT} y={top} width={_WIDTH - _LEFT} height={_LANE - 4} />"
            f"<text x=0 y={top + 15}>{escape(lane[:13])}</text>"
        )
        shapes += _bars([span for span in kind.spans if span.stream == lane], top, scale)
    bottom = _TOP + _CHART + 20 + len(lanes) * _LANE
    shapes.append(
        f"<text x={_LEFT} y={bottom}>0</text><text x={_WIDTH} y={bottom} text-anchor=end>"
        f"{format_seconds(estimate.step_seconds)}</text>"
    )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {bottom + 6}" role=img aria-label="memory and streams">'
        f"{''.join(shapes)}</svg>"
    )


def _memory(kind: RankEstimate, capacity: int) -> Iterator[str]:
    """A limit is drawn only if the curve would still be seen beneath it."""
    limits = {"peak": kind.peak_bytes, "reserved": kind.reserved_bytes, "capacity": capacity}
    limits = {name: size for name, size in limits.items() if size <= 4 * kind.peak_bytes}
    most, floor = max(limits.values()) or 1, _TOP + _CHART
    step = (_WIDTH - _LEFT) / (len(kind.memory) or 1)
    path = "".join(f"V{floor - _CHART * size / most:.1f}h{step:.3f}" for size in kind.memory)
    yield f'<path class=memory d="M{_LEFT} {floor}{path}V{floor}Z"/>'
    yield f"<text x=0 y={floor - 4}>live memory</text>"
    for number, (name, size) in enumerate(limits.items()):
        y = floor - _CHART * size / most
        yield (
            f'<path class=limit d="M{_LEFT} {y:.1f}H{_WIDTH}"/>'
            f'<text x={_LEFT + 4 + 140 * number} y="{y - 3:.1f}">{name} {format_bytes(size)}</text>'
        )


def _bars(spans: Sequence[Span], top: int, scale: float) -> Iterator[str]:
    """Neighbours within a pixel are one bar, which the longest of them names."""
    groups: list[list[Span]] = []
    for span in spans:
        if (
            groups
            and groups[-1][0].phase == span.phase
            and (span.end - groups[-1][0].start) * scale < 1
        ):
            groups[-1].append(span)
        else:
            groups.append([span])
    for group in groups:
        span = max(group, key=lambda each: each.end - each.start)
        colour = _PHASES[span.phase] if span.stream == "compute" else _COMMUNICATION
        tip = f"{span.name}, {format_seconds(span.end - span.start)}\n{span.source or ''}"
        width = max((group[-1].end - group[0].start) * scale, 0.3)
        yield (
            f'<rect x="{_LEFT + group[0].start * scale:.2f}" y={top} width="{width:.2f}" '
            f'height={_LANE - 4} fill="{colour}"><title>{escape(tip)}</title></rect>'
        )
