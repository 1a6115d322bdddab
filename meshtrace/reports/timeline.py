"""A schedule as an SVG: a lane for each mesh axis, and a bar for each collective."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from meshtrace.ir import KINDS, Collective
from meshtrace.ir.cost import bytes_sent, format_bytes
from meshtrace.ir.notation import format_origin

_PALETTE = "3b76d9 e0662b 1fa187 9b59d0 c9a100 b5494f 5aa9c9 7d9b2f 777777 d45fa5 8a6a4f"
_COLOURS = {kind: f"#{colour}" for kind, colour in zip(KINDS, _PALETTE.split(), strict=True)}
_WIDTH, _LEFT, _TOP, _LANE = 1130, 70, 20, 46
#: Past this, a bar stands for the largest of several neighbours.
_MAX_BARS = 2000


def timeline(
    calls: Sequence[Collective], mesh: Mapping[str, int], anchor: Callable[[Collective], str]
) -> str:
    lanes = [*mesh, *(["(other)"] if any(call.ranks for call in calls) else [])]
    sizes = [bytes_sent(call, mesh) or 0 for call in calls]
    step, most = (_WIDTH - _LEFT) / len(calls), max(sizes) or 1
    each = math.ceil(len(calls) / _MAX_BARS)
    shapes = [
        f"<rect class=lane x={_LEFT} y={_TOP + n * _LANE} "
        f"width={_WIDTH - _LEFT} height={_LANE - 4} />"
        f"<text x=0 y={_TOP + n * _LANE + 26}>{escape(lane[:10])}</text>"
        for n, lane in enumerate(lanes)
    ]
    labelled = -math.inf
    for index, call in enumerate(calls):
        x = _LEFT + index * step
        if (index == 0 or call.phase != calls[index - 1].phase) and x - labelled > 80:
            shapes.append(f'<text x="{min(x, _WIDTH - 70):.1f}" y=12>▸ {call.phase}</text>')
            labelled = x
    for start in range(0, len(calls), each):
        batch = sorted(range(start, min(start + each, len(calls))), key=sizes.__getitem__)
        largest = {lane: index for index in batch for lane in calls[index].axes or lanes[-1:]}
        for lane, index in largest.items():
            call, height = calls[index], 4 + (_LANE - 8) * math.sqrt(sizes[index] / most)
            top = _TOP + (lanes.index(lane) + 1) * _LANE - 4 - height
            tip = f"{index + 1}: {call}, {format_bytes(sizes[index])}\n{format_origin([call])}"
            shapes.append(
                f'<a href="#{anchor(call)}"><rect x="{_LEFT + start * step:.1f}" y="{top:.1f}" '
                f'width="{min(0.85 * step * each, 40):.2f}" height="{height:.1f}" '
                f'fill="{_COLOURS[call.kind]}"><title>{escape(tip)}</title></rect></a>'
            )
    kinds = dict.fromkeys(call.kind for call in calls)
    key = "".join(f'<span class=key style="background:{_COLOURS[k]}"></span>{k}' for k in kinds)
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_TOP + len(lanes) * _LANE}" role=img aria-label=timeline>'
        f"{''.join(shapes)}</svg><div class=faint>In run order; a taller bar sends more. "
        f"Click one for its cause.{key}</div>"
    )
