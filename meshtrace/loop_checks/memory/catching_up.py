"""Adds the steps that are left out of a loop to the script's own counts.

Otherwise a test such as ``if step >= 2000`` would take another branch than in the real job, and a
later stage of training could need far more memory, or far less. ``Gaps`` is told of the rest.
"""

import ast
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.loop_checks.ahead.guarded import added_by
from meshtrace.loop_checks.ahead.histories import histories_in, is_an_append
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.observer import LoopLength
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.ahead.tallies import Tally, sums_in
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.loop_checks.memory.gaps import Gaps, Skip
from meshtrace.tracing.rank import Rank, RankObserver

#: The counts are read in these steps, and from the last two that are followed.
_EARLY = (2, 3)


@dataclass
class _Nest:
    """Loops that lie inside one another, the innermost first."""

    rests: Sequence[Rest]
    #: The steps to come that its inner loops have already accounted for.
    done: float = 0


class CatchingUp(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._length = rank.capture.observer(LoopLength).wanted_if(lambda: True)
        #: The counts' values at some of the followed steps.
        self._seen: dict[int, Mapping[Hashable, float]] = {}
        #: The loops that ran in each step from the last followed one on.
        self._nests: dict[int, _Nest] = {}
        self._gaps = Gaps()

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        if step in _EARLY or step >= last - 1:
            self._gaps.see_run(spots := self._spots())
            if step <= last:
                self._gaps.measure(spots, step)
                self._seen[step] = {each.key: each.value for each in _counts_in(spots)}
        if step >= last:
            self._nests[step] = _Nest(self._length.rests())

    def _spots(self) -> list[Spot]:
        return spots_ahead(own_objects(is_read_class), self.rank.steps.done)

    def on_cut(self, event: events.LoopCut) -> None:
        nest, done = self._nests.get(event.step, _Nest(())), self.rank.steps.done
        if not (rest := next((each for each in nest.rests if each.is_cut_by(event)), None)):
            return
        left, nest.done = rest.steps - max(nest.done, done - event.step), rest.steps
        if (steps := _steps_skipped(rest, left, event, is_outer=rest is not nest.rests[0])) <= 0:
            return
        spots = self._spots()
        counts = [
            each
            for each in _counts_in(spots)
            if self._gain_of(each) or any(_gain_in_a_round(each, loop) for loop in nest.rests)
        ]
        skip = Skip(done, done + self._length.caught_up, rest, left, nest.rests)
        self._gaps.see_skip(spots, skip, counts)
        if math.isfinite(steps):
            self.stream.emit(events.CountsRaised(round(steps)))
            for each in counts:
                by_rounds = sum(
                    _gain_in_a_round(each, loop) * round(steps / (loop.in_a_round or 1))
                    for loop in nest.rests[: nest.rests.index(rest) + 1]
                )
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
        return self._gaps.lag()


def _counts_in(spots: Sequence[Spot]) -> list[Tally]:
    return [*sums_in(spots), *histories_in(spots)]


def _steps_skipped(rest: Rest, left: float, event: events.LoopCut, *, is_outer: bool) -> float:
    """Return how many of the steps ``left`` are not run, and tell the loop its real last round."""
    if math.isfinite(left) and rest.in_a_round:
        rounds = math.ceil(round(left / rest.in_a_round, 6))
        if rest.ends_early or not event.last_rounds:
            event.end_after(rounds)
        if rest.ends_early and event.last_rounds and is_outer:  # Its last round may be shorter.
            return (rounds - event.last_rounds) * rest.in_a_round
    return left - (rest.in_a_round * event.last_rounds if event.last_rounds else event.last_steps)


def _gain_in_a_round(tally: Tally, rest: Rest) -> int:
    """Return what a loop's own body always adds to a count, as in ``epoch += 1``."""
    for node, _ in (each for each in tally.changes if rest.node and each.node in rest.node.body):
        match added_by(node):
            case ast.Constant(int(gain)):
                return gain
        if is_an_append(node):
            return 1
    return 0
