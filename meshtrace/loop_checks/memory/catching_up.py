"""Adds the steps that are left out of a loop to the script's own counts.

Otherwise a test such as ``if step >= 2000`` would take another branch than in the real job, and a
later stage of training could need far more memory, or far less.
"""

import ast
import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from meshtrace._torch import frames
from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.ahead.tallies import Tally, tallies_in
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.loop_checks.memory.observer import LiveTensors
from meshtrace.tracing.rank import Rank, RankObserver

#: The counts are read in these steps, and in the last two that are followed.
_EARLY = (2, 3)


@dataclass
class _Nest:
    """Loops that lie inside one another."""

    #: The steps to come that its inner loops have already accounted for.
    done: float = 0


class CatchingUp(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._length = rank.capture.observer(LiveTensors).length
        #: The counts' values at some of the followed steps.
        self._seen: dict[int, Mapping[Hashable, int]] = {}
        #: The loops that are still to be cut short, the innermost first, as they were first seen.
        self._loops: dict[Hashable, tuple[Rest, _Nest]] = {}
        self._lag: Lag | None = None

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        if step <= last and (step in _EARLY or step >= last - 1):
            self._seen[step] = {each.key: each.value for each in self._tallies()}
        if step >= last:
            self._length.look(step, is_cut=True)
            nest, rests = _Nest(), self._length.rests()
            self._loops = {each.key: self._loops.get(each.key, (each, nest)) for each in rests}
        elif step > last - LOOKS_IN_A_ROW:
            self._length.see_counts(step)

    def _tallies(self) -> list[Tally]:
        return tallies_in(spots_ahead(own_objects(is_read_class), self.rank.steps.done))

    def on_cut(self, event: events.LoopCut) -> None:
        key = next((key for key, (rest, _) in self._loops.items() if rest.is_cut_by(event)), None)
        if key is None:
            return
        (rest, nest), tallies = self._loops.pop(key), self._tallies()
        steps = rest.steps - nest.done - (rest.in_a_round if event.has_a_last_round else 0)
        nest.done = rest.steps
        if not math.isfinite(steps):
            if not self._lag and any(map(self._gain_of, tallies)):
                self._lag = Lag(self.rank.steps.done + 1, frames.own_line())
        elif steps > 0:
            event.added_steps = round(steps)
            self._length.caught_up += round(steps)
            for each in tallies:
                by_rounds = _gain_in_a_round(each, rest) * round(steps / (rest.in_a_round or 1))
                each.set(each.value + (round(steps * self._gain_of(each)) or by_rounds))

    def _gain_of(self, tally: Tally) -> float:
        """Return what a count gains in a step, or 0 unless it has been seen to rise in each."""
        seen = [(step, own[tally.key]) for step, own in self._seen.items() if tally.key in own]
        gains = [new - old for (a, old), (b, new) in itertools.pairwise(seen) if b == a + 1]
        if not gains or min(gains) <= 0:
            return 0
        (first, old), (last, new) = seen[0], seen[-1]
        return max((new - old) / (last - first), 0)

    def report(self) -> Lag | None:
        return self._lag


def _gain_in_a_round(tally: Tally, rest: Rest) -> int:
    """Return what a loop's own body always adds to a count, as in ``epoch += 1``."""
    for node in (each for each in tally.sums if rest.node and each in rest.node.body):
        match node:
            case ast.AugAssign(_, _, ast.Constant(int(gain))):
                return gain
    return 0
