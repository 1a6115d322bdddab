"""From a trace's tapes to its Estimate."""

from collections.abc import Mapping

import msgspec

from meshtrace.estimating import caveats
from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.calibration import calibration
from meshtrace.estimating.durations import Durations
from meshtrace.estimating.hardware import Hardware
from meshtrace.estimating.peaks import peak_of
from meshtrace.estimating.replay import replay
from meshtrace.estimating.summaries import summary
from meshtrace.estimating.taping.tape import Tape
from meshtrace.ir import Trace
from meshtrace.ir.estimates import Estimate, RankEstimate
from meshtrace.ir.layout import Layout

#: Less than this makes no kind of rank of its own, as when only one of them logs.
_NOISE = {"peak_bytes": 4096, "compute_seconds": 5e-5, "bubble_seconds": 5e-5}


def estimate_of(trace: Trace, tapes: Mapping[int, Tape], hardware: Hardware) -> Estimate:
    durations = Durations(hardware, calibration().constants)
    played = replay(tapes, Layout(trace.mesh, trace.mesh_ranks), durations)
    reserved = {rank: reserved_for(tape, hardware.capacity) for rank, tape in tapes.items()}
    kinds = _kinds(
        [summary(n, played[n], peak_of(tapes[n]), reserved[n].bytes) for n in sorted(tapes)]
    )
    compute = max(each.compute_seconds for each in kinds)
    seconds = max(compute, *(each.end - each.start for each in played.values()))
    most, was_flushed = max(reserved.values())
    return Estimate(
        hardware=hardware.name,
        capacity_bytes=hardware.capacity,
        peak_bytes=max(each.peak_bytes for each in kinds),
        reserved_bytes=most,
        step_seconds=seconds,
        compute_seconds=compute,
        exposed_seconds=seconds - compute,
        accuracy=caveats.accuracy(),
        caveats=(
            *caveats.about_memory(most, hardware, was_flushed=was_flushed),
            *caveats.about_job(trace, tapes, played, seconds),
            *caveats.about_hardware(hardware),
        ),
        ranks=kinds,
    )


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
        )
        for kind in kinds
    )


def _are_alike(one: RankEstimate, other: RankEstimate) -> bool:
    pairs = ((getattr(one, name), getattr(other, name), noise) for name, noise in _NOISE.items())
    return all(abs(a - b) <= max(a / 100, b / 100, noise) for a, b, noise in pairs)
