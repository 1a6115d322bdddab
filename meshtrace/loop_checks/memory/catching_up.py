"""Adds the steps that are left out of a loop to the script's own counts, and notes what else those
steps would have done.

Otherwise a test such as ``if step >= 2000`` would take another branch than in the real job, and a
later stage of training could need far more memory, or far less.
"""

import ast
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from meshtrace._torch import frames
from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.ir.estimates import Uncounted
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.ahead.tallies import Tally, sums_in
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.loop_checks.memory.gaps import Gaps
from meshtrace.loop_checks.memory.observer import LiveTensors
from meshtrace.tracing.rank import Rank, RankObserver

#: The counts are read in these steps, and from the last two that are followed.
_EARLY = (2, 3)


@dataclass
class _Nest:
    """Loops that lie inside one another."""

    #: The step in which they were first seen.
    step: int
    #: What cutting them short would miss.
    gaps: Mapping[Hashable, Uncounted]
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
        self._gaps, self._lags = Gaps(), dict[Hashable, Lag]()

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        if last - LOOKS_IN_A_ROW < step < last:
            self._length.see_counts(step)
        if step in _EARLY or step >= last - 1:
            self._gaps.see_taken(spots := self._spots())
            if step <= last:
                self._gaps.measure(spots, step)
                self._seen[step] = {each.key: each.value for each in sums_in(spots)}
            if step >= last:
                self._see_loops(spots, step)

    def _spots(self) -> list[Spot]:
        return spots_ahead(own_objects(is_read_class), self.rank.steps.done)

    def _see_loops(self, spots: Sequence[Spot], step: int) -> None:
        self._length.look(step, is_cut=True)
        rests, gaps = self._length.rests(), {}
        if any(each.steps and each.key not in self._loops for each in rests):
            raised = [
                tally
                for tally in (sums_in(spots) if rests[-1].steps < math.inf else ())
                if self._gain_of(tally) or any(_gain_in_a_round(tally, each) for each in rests)
            ]
            gaps = dict(self._gaps.ahead(spots, rests, raised))
        nest = _Nest(step, gaps)
        self._loops = {each.key: self._loops.get(each.key, (each, nest)) for each in rests}

    def on_cut(self, event: events.LoopCut) -> None:
        key = next((key for key, (rest, _) in self._loops.items() if rest.is_cut_by(event)), None)
        if key is None:
            return
        (rest, nest), done = self._loops.pop(key), self.rank.steps.done
        steps = rest.steps - max(nest.done, done - nest.step)
        steps -= rest.in_a_round * event.last_rounds if event.last_rounds else 0
        nest.done = rest.steps
        if steps <= 0:
            return
        tallies, gaps = sums_in(self._spots()), dict(nest.gaps)
        if math.isfinite(steps):
            event.added_steps = round(steps)
            self._length.caught_up += round(steps)
            for each in tallies:
                by_rounds = _gain_in_a_round(each, rest) * round(steps / (rest.in_a_round or 1))
                each.set(each.value + (round(steps * self._gain_of(each)) or by_rounds))
        elif any(map(self._gain_of, tallies)):
            gaps[key] = Uncounted("length", frames.own_line())
        self._lags = {key: Lag(done + 1, each) for key, each in gaps.items()} | self._lags

    def _gain_of(self, tally: Tally) -> float:
        """Return what a count gains in a step, or 0 unless it has been seen to rise in each."""
        seen = [(step, own[tally.key]) for step, own in self._seen.items() if tally.key in own]
        gains = [new - old for (a, old), (b, new) in itertools.pairwise(seen) if b == a + 1]
        if not gains or min(gains) <= 0:
            return 0
        (first, old), (last, new) = seen[0], seen[-1]
        return max((new - old) / (last - first), 0)

    def report(self) -> Lag | None:
        """Return the first step that lags, with the cause that tells a user most."""
        lags = sorted(
            (each for key, each in self._lags.items() if key not in self._gaps.taken),
            key=lambda each: (each.why.cause == "length", each.step),
        )
        return lags[0]._replace(step=min(each.step for each in lags)) if lags else None


def _gain_in_a_round(tally: Tally, rest: Rest) -> int:
    """Return what a loop's own body always adds to a count, as in ``epoch += 1``."""
    for node, _ in tally.changes:
        match node:
            case ast.AugAssign(_, _, ast.Constant(int(n))) if rest.node and node in rest.node.body:
                return n
    return 0
