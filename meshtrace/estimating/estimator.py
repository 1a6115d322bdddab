"""From a trace's tapes to its Estimate."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping

import msgspec

from meshtrace.estimating import caveats
from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.calibration import Constants, calibration
from meshtrace.estimating.durations import Durations
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.outside import outside_bytes
from meshtrace.estimating.peaks import live_in
from meshtrace.estimating.replay import Played, replay
from meshtrace.estimating.summaries import summary
from meshtrace.estimating.taping.tape import Moment, Tape
from meshtrace.estimating.throughput import batch_per_gpu
from meshtrace.ir import Collective, Trace
from meshtrace.ir.estimates import Estimate, RankEstimate, fullest
from meshtrace.ir.layout import Layout

#: Less than this makes no kind of rank of its own, as when only one of them logs.
_NOISE = {"peak_bytes": 4096, "compute_seconds": 2e-4, "bubble_seconds": 2e-4}

_SCORES_AGAIN = ("attention", "backward")


class Timing:
    """The tapes up to their steady step, which can be played with any constants."""

    def __init__(self, trace: Trace, tapes: Mapping[int, Tape], hardware: Hardware) -> None:
        self.hardware, self.layout = hardware, Layout(trace.mesh, trace.mesh_ranks)
        self.saves = {step for tape in tapes.values() for step in tape.saves}
        step = _steady_step(tapes.values(), self.saves)
        self.tapes = {
            rank: msgspec.structs.replace(
                tape, entries=tape.entries[: tape.boundaries[: step + 1][-1] + 1]
            )
            for rank, tape in tapes.items()
        }

    def durations(self, constants: Constants) -> Durations:
        tape = self.tapes[min(self.tapes)]
        return Durations(
            self.hardware, constants, ranks_per_host=tape.ranks_per_host, has_nvls=tape.has_nvls
        )

    def play(self, constants: Constants) -> dict[int, Played]:
        return replay(self.tapes, self.layout, self.durations(constants))


def step_seconds(played: Mapping[int, Played]) -> float:
    return max(each.end - each.start for each in played.values())


def _steady_step(tapes: Collection[Tape], saves: Collection[int]) -> int:
    """Return the last step that holds no evaluation and no save, unless that is the first."""
    last = max(len(tape.boundaries) for tape in tapes) - 1
    moments = (each for tape in tapes for each in tape.entries if type(each) is Moment)
    unusual = {*saves, *(each.step for each in moments if each.what == "evaluation")}
    return next((step for step in range(last, 1, -1) if step - 1 not in unusual), last)


def estimate_of(
    trace: Trace, tapes: Mapping[int, Tape], hardware: Hardware, constants: Constants | None = None
) -> Estimate:
    constants, timing = constants or calibration().constants, Timing(trace, tapes, hardware)
    played, durations = timing.play(constants), timing.durations(constants)
    ranks, step_bytes, was_flushed = [], 0, False
    for rank, tape in sorted(tapes.items()):
        calls = _gpu_calls(trace.collectives(rank=rank, step="all"), tape)
        outside = outside_bytes(rank, calls, timing.layout, durations.joined)
        reserved, live = (
            reserved_for(tape, hardware.capacity - outside),
            live_in(tape, timing.saves),
        )
        on_host = live_in(tape, timing.saves, on_host=True).peak
        ranks.append(summary(rank, played[rank], live, on_host, reserved.bytes, outside))
        step_bytes, was_flushed = (
            max(step_bytes, live.step_bytes),
            was_flushed | reserved.was_flushed,
        )
    busiest = max(ranks, key=lambda each: each.compute_seconds)
    worst = fullest(ranks)
    seconds = max(busiest.compute_seconds, step_seconds(played))
    tokens, samples = batch_per_gpu(timing.tapes, timing.layout)
    flops = statistics.mean(map(_model_flops, played.values()))
    per_second = 1 / seconds if seconds else 0
    estimate = Estimate(
        hardware=hardware.name,
        capacity_bytes=hardware.capacity,
        peak_bytes=max(each.peak_bytes for each in ranks),
        step_bytes=step_bytes,
        reserved_bytes=max(each.reserved_bytes for each in ranks),
        outside_bytes=worst.outside_bytes,
        host_bytes=_fullest_host(ranks, min(durations.per_host, trace.world_size)),
        host_capacity_bytes=hardware.host_capacity,
        step_seconds=seconds,
        compute_seconds=busiest.compute_seconds,
        host_seconds=busiest.host_seconds,
        exposed_seconds=seconds - busiest.compute_seconds,
        tokens_per_second=tokens and tokens * per_second,
        samples_per_second=samples and samples * per_second,
        mfu=flops * per_second / (hardware.dense_bf16_tflop_per_s * 1e12),
        accuracy=caveats.accuracy(),
        caveats=(),
        ranks=_kinds(ranks),
    )
    return msgspec.structs.replace(
        estimate,
        caveats=(
            *caveats.about_memory(estimate, tapes[min(tapes)], was_flushed=was_flushed),
            *caveats.about_job(trace, timing.tapes, played, estimate),
            *caveats.about_hardware(hardware),
        ),
    )


def _gpu_calls(calls: Iterable[Collective], tape: Tape) -> Iterable[Collective]:
    return (each for each in calls if each.backend != "gloo" or not tape.has_gpus)


def _model_flops(played: Played) -> float:
    """Return the FLOPs of the forward and the backward, without what is computed a second time.

    A fifth of attention's backward computes the scores again.
    """
    kernels = (each for each, _, _ in played.kernels if not each.place.is_recomputed)
    return math.fsum(
        each.work.flops * (0.8 if (each.work.kind, each.place.phase) == _SCORES_AGAIN else 1)
        for each in kernels
        if each.place.phase != "update"
    )


def _fullest_host(ranks: list[RankEstimate], per_host: int) -> int:
    """A rank that was not traced is taken to need what most traced ones do."""
    known = {each.ranks[0]: each.host_bytes for each in ranks}
    usual = statistics.median_low(known.values())
    hosts = (range(n * per_host, (n + 1) * per_host) for n in {n // per_host for n in known})
    return max(sum(known.get(rank, usual) for rank in host) for host in hosts)


def _kinds(ranks: list[RankEstimate]) -> tuple[RankEstimate, ...]:
    """Group the ranks' estimates.

    Ranks within a hundredth of each other are one kind, with the worst one's figures.
    """
    kinds: list[list[RankEstimate]] = []
    for rank in ranks:
        if (kind := next((each for each in kinds if _are_alike(each[0], rank)), None)) is None:
            kinds.append(kind := [])
        kind.append(rank)
    return tuple(
        msgspec.structs.replace(
            max(kind, key=lambda each: each.peak_bytes),
            ranks=tuple(each.ranks[0] for each in kind),
            reserved_bytes=max(each.reserved_bytes for each in kind),
            outside_bytes=max(each.outside_bytes for each in kind),
            host_peak=max(kind, key=lambda each: each.host_bytes).host_peak,
        )
        for kind in kinds
    )


def _are_alike(one: RankEstimate, other: RankEstimate) -> bool:
    pairs = ((getattr(one, name), getattr(other, name), noise) for name, noise in _NOISE.items())
    return all(abs(a - b) <= max(a / 100, b / 100, noise) for a, b, noise in pairs)
