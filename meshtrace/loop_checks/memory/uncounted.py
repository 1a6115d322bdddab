"""Leaves out of an estimate the steps that the real job would take in another way."""

from collections.abc import Mapping

import msgspec

from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.peaks import live_in
from meshtrace.estimating.taping.tape import Tape
from meshtrace.ir.estimates import Estimate
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.tracing.results import Run

_LEAST_RISE = 1.02


def sure_tapes(run: Run) -> Mapping[int, Tape]:
    lags = run.reports(Lag)
    return {
        rank: tape.without_steps(lags[rank].step) if rank in lags else tape
        for rank, tape in run.reports(Tape).items()
    }


def with_uncounted(estimate: Estimate, run: Run) -> Estimate:
    """A loop of unknown length is named only if later training needs more."""
    tapes, lags = run.reports(Tape), run.reports(Lag)
    if not (ranks := lags.keys() & tapes.keys()):
        return estimate
    room = estimate.capacity_bytes - estimate.outside_bytes
    size, rank = max((reserved_for(tapes[each], room).bytes, each) for each in ranks)
    is_more = live_in(tapes[rank]).peak.bytes > estimate.peak_bytes * _LEAST_RISE
    needed = size + estimate.outside_bytes if is_more else None
    why = msgspec.structs.replace(lags[rank].why, needed_bytes=needed)
    is_named = is_more or why.cause != "length"
    return msgspec.structs.replace(estimate, uncounted=why if is_named else None)
