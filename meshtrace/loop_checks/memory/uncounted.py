"""Leaves out of an estimate the steps that the real job would take in another way."""

from collections.abc import Mapping

import msgspec

from meshtrace.estimating.peaks import live_in
from meshtrace.estimating.taping.tape import Tape
from meshtrace.ir.estimates import Estimate
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.tracing.results import Run


def sure_tapes(run: Run) -> Mapping[int, Tape]:
    lags = run.reports(Lag)
    return {
        rank: tape.without_steps(lags[rank].step) if rank in lags else tape
        for rank, tape in run.reports(Tape).items()
    }


def with_uncounted(estimate: Estimate, run: Run) -> Estimate:
    """Add the peak of those steps, if it is higher than all that were counted."""
    tapes = run.reports(Tape)
    peaks = (
        msgspec.structs.replace(live_in(tapes[rank]).peak, source=lag.source)
        for rank, lag in run.reports(Lag).items()
        if rank in tapes
    )
    higher = (each for each in peaks if each.bytes > estimate.peak_bytes)
    highest = max(higher, key=lambda each: each.bytes, default=None)
    return msgspec.structs.replace(estimate, uncounted=highest)
