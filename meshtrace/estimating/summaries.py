"""One rank's replay and its peak, boiled down to what is shown and saved."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from meshtrace.estimating.peaks import Peak
from meshtrace.estimating.replay import Played, Stall
from meshtrace.estimating.taping.tape import MAIN_STREAM
from meshtrace.ir.collective import format_call, format_group
from meshtrace.ir.estimates import Exposure, RankEstimate, Span
from meshtrace.ir.modules import common_module

_SLICES = 400
_MAX_EXPOSURES = 12


def summary(rank: int, played: Played, peak: Peak, reserved: int) -> RankEstimate:
    computing = [each for each in played.kernels if each[0].stream == MAIN_STREAM]
    return RankEstimate(
        ranks=(rank,),
        peak_bytes=peak.bytes,
        reserved_bytes=reserved,
        peak_phase=peak.phase,
        uses=peak.uses,
        holders=peak.holders,
        compute_seconds=sum(end - start for _, start, end in computing),
        bubble_seconds=sum(stall.bubble for stall in played.stalls),
        communication_seconds=sum(meeting.seconds for _, meeting in played.calls),
        flops=float(sum(kernel.work.flops for kernel, _, _ in played.kernels)),
        exposures=_exposures(played.stalls),
        spans=tuple(_spans(played)),
        memory=_memory(played, peak),
    )


def _exposures(stalls: list[Stall]) -> tuple[Exposure, ...]:
    alike: dict[object, list[Stall]] = defaultdict(list)
    for stall in stalls:
        if call := stall.call:
            alike[call.phase, format_call(call), call.source, call.library, call.cause].append(
                stall
            )
    found = []
    for same in alike.values():
        calls = [stall.call for stall in same if stall.call]
        module, first = common_module(call.module for call in calls) or None, calls[0]
        seconds = sum(stall.seconds for stall in same)
        found.append(
            Exposure(seconds, len(calls), first.phase, format_call(first), module, first.source)
        )
    return tuple(sorted(found, key=lambda each: -each.seconds)[:_MAX_EXPOSURES])


def _spans(played: Played) -> Iterator[Span]:
    """Return the spans of the time line.

    The kernels that one module runs without a pause make one span.
    """

    def since_start(time: float) -> float:
        return round(max(time - played.start, 0), 9)

    spans: list[Span] = []
    for kernel, start, end in played.kernels:
        if kernel.stream == MAIN_STREAM:
            place = kernel.place
            name, begin, source = place.module or place.phase, since_start(start), place.source
            if spans and (spans[-1].end, spans[-1].name, spans[-1].phase) == (
                begin,
                name,
                place.phase,
            ):
                begin, source = spans[-1].start, spans.pop().source
            spans.append(Span("compute", begin, since_start(end), name, place.phase, source))
    yield from spans
    for call, meeting in played.calls:
        assert meeting.end is not None
        lane = [format_group(call), f"({call.channel + 1})" * bool(call.channel)]
        if call.peer is not None:
            lane.append(f"{'to' if call.kind == 'send' else 'from'} {call.peer}")
        times = map(since_start, (meeting.end - meeting.seconds, meeting.end))
        name = " in ".join(filter(None, (str(call), call.module)))
        yield Span(
            " ".join(filter(None, lane)), next(times), next(times), name, call.phase, call.source
        )


def _memory(played: Played, peak: Peak) -> tuple[int, ...]:
    levels = peak.levels[-len(played.times) :]
    width = (played.end - played.start) / _SLICES or 1
    slices, before = [0] * _SLICES, levels[0]
    places = (min(int((time - played.start) / width), _SLICES - 1) for time in played.times)
    for (first, last), level in zip(itertools.pairwise((0, *places)), levels, strict=True):
        for index in range(first, last + 1):
            slices[index] = max(slices[index], before)
        slices[last], before = max(slices[last], level), level
    return tuple(slices)
