"""Reads the job's length in the last followed steps, for the observers that want it."""

import math
from collections.abc import Callable

from meshtrace.capture import events
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.length import Length
from meshtrace.tracing.rank import Rank, RankObserver


class LoopLength(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._length, self._wishes = Length(), list[Callable[[], object]]()

    def wanted_if(self, is_wanted: Callable[[], object]) -> Length:
        self._wishes.append(is_wanted)
        return self._length

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        self._length.see_step(step)
        if step > last - LOOKS_IN_A_ROW and any(each() for each in self._wishes):
            if step < last:
                self._length.see_counts(step)
            else:
                self._length.look(step, is_cut=True)

    def on_raised(self, event: events.CountsRaised) -> None:
        self._length.caught_up += event.steps
