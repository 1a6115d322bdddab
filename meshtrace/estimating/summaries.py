"""One rank's replay and its peak, boiled down to what is shown and saved."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from meshtrace.estimating.peaks import Live
from meshtrace.estimating.replay import Played, Stall
from meshtrace.estimating.taping.tape import MAIN_STREAM, Kernel
from meshtrace.ir.collective import format_call, format_group
from meshtrace.ir.estimates import Exposure, Peak, RankEstimate, Share, Span
from meshtrace.ir.modules import common_module, module_pattern

_SLICES = 400
_MAX_EXPOSURES, _MAX_SHARES = 12, 24


def summary(
    rank: int, played: Played, live: Live, on_host: Peak, reserved: int, outside: int
) -> RankEstimate:
    by_kernel, by_module = defaultdict[str, float](float), defaultdict[str, float](float)
    for kernel, start, end in played.kernels:
        if kernel.stream == MAIN_STREAM:
            by_kernel[kind_of(kernel)] += end - start
            is_update = kernel.place.phase == "update"
            name = "(optimizer)" if is_update else module_pattern(kernel.place.module)
            by_module[name] += end - start
    return RankEstimate(
        ranks=(rank,),
        peak_bytes=live.peak.bytes,
        peak_phase=live.peak.phase,
        peaks=tuple(live.peaks),
        uses=live.uses,
        holders=live.holders,
        bytes_by_module=_shares(live.by_module),
        compute_seconds=sum(by_kernel.values()) + played.idle,
        host_seconds=played.idle,
        bubble_seconds=sum(stall.bubble for stall in played.stalls),
        communication_seconds=sum(meeting.seconds for _, meeting in played.calls),
        flops=float(sum(kernel.work.flops for kernel, _, _ in played.kernels)),
        seconds_by_kernel=_shares(by_kernel),
        seconds_by_module=_shares(by_module),
        exposures=_exposures(played.stalls),
        spans=tuple(_spans(played)),
        memory=_memory(played, live),
        reserved_bytes=reserved,
        outside_bytes=outside,
        host_peak=on_host,
    )


def kind_of(kernel: Kernel) -> str:
    return "optimizer" if kernel.place.phase == "update" else kernel.work.kind


def _shares(amounts: Mapping[str, float]) -> tuple[Share, ...]:
    """Return the largest amounts, and the sum of the others."""
    ranked = sorted(amounts.items(), key=lambda each: -each[1])
    shares = [Share(name or "(top level)", amount) for name, amount in ranked[:_MAX_SHARES]]
    shares.append(Share("(others)", sum(amount for _, amount in ranked[_MAX_SHARES:])))
    return tuple(each for each in shares if each.amount)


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


def _memory(played: Played, live: Live) -> tuple[int, ...]:
    levels = live.levels[played.first : played.first + len(played.times)]
    width = (played.end - played.start) / _SLICES or 1
    slices, before = [0] * _SLICES, levels[0]
    places = (min(int((time - played.start) / width), _SLICES - 1) for time in played.times)
    for (first, last), level in zip(itertools.pairwise((0, *places)), levels, strict=True):
        for index in range(first, last + 1):
            slices[index] = max(slices[index], before)
        slices[last], before = max(slices[last], level), level
    return tuple(slices)
