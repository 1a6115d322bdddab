"""Tells the caller, now and then, which step and which line a rank is at."""

from time import monotonic

from meshtrace._torch import frames
from meshtrace.capture import events
from meshtrace.tracing.rank import Rank, RankObserver

_SECONDS = 0.5


class Whereabouts(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._due = monotonic() + _SECONDS

    def on_op(self, event: events.OpRan) -> None:
        if self.rank.plan.steps and monotonic() > self._due:
            self._due, steps = monotonic() + _SECONDS, self.rank.steps
            what = f"in step {steps.current:,}" if steps.current else "setting up"
            self.rank.process.say(
                f"{'evaluating' if steps.is_evaluating else what}, at {frames.own_line()}"
            )
