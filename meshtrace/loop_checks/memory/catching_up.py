"""Adds the steps that are left out of a loop to the script's own counts.

Otherwise a test such as ``if step >= 2000`` would take another branch than in the real job, and a
later stage of training could need far more memory, or far less.
"""

import ast
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from meshtrace._torch import frames
from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.loop_checks.ahead.conditions import Rising
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.guarded import assigned_by, name_of
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.ahead.tallies import tallies
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.loop_checks.memory.observer import LiveTensors
from meshtrace.tracing.rank import Rank, RankObserver


@dataclass
class _Nest:
    """The loops that ran in one step, the innermost first."""

    rests: list[Rest]
    #: The names that they only add to.
    counts: frozenset[str]
    #: How many of their steps have been run or added since.
    done: float = 0


class CatchingUp(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._length = rank.capture.observer(LiveTensors).length
        self._at_first: Mapping[Hashable, int] = {}
        #: What each variable has gained in a followed step.
        self._gains: Mapping[Hashable, float] | None = None
        #: By a ``Rest``'s number and node: the first nest that had it, until it is cut short.
        self._nests: dict[Hashable, _Nest] = {}
        self._lag: Lag | None = None

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        if step == 1:
            self._at_first = {each.key: each.value for each in tallies()}
        elif last - LOOKS_IN_A_ROW < step < last:
            self._length.see_counts(step)
        elif step >= last:
            self._look(step)

    def _look(self, step: int) -> None:
        if self._gains is None:
            old = (each for each in tallies() if each.key in self._at_first)
            self._gains = {e.key: (e.value - self._at_first[e.key]) / (step - 1) for e in old}
        self._length.look(step, is_cut=True)
        nest = _Nest(self._length.rests(), _counts(step))
        self._nests = {each[:2]: self._nests.get(each[:2], nest) for each in nest.rests}

    def on_cut(self, event: events.LoopCut) -> None:
        for nest in list(self._nests.values()):
            for depth, rest in enumerate(nest.rests):
                if _is_cut(rest, event) and self._nests.get(rest[:2]) is nest:
                    del self._nests[rest[:2]]
                    self._skip(nest, depth, event)
                    return

    def _skip(self, nest: _Nest, depth: int, event: events.LoopCut) -> None:
        rest, gains = nest.rests[depth], self._gains or {}
        counts = [each for each in tallies() if each.name in nest.counts]
        steps = rest.steps - nest.done - (rest.in_a_round if event.has_a_last_round else 0)
        nest.done = rest.steps
        if not math.isfinite(steps):
            if not self._lag and any(gains.get(each.key) for each in counts):
                self._lag = Lag(self.rank.steps.done + 1, frames.own_line())
            return
        steps = max(steps, 0)
        self._length.caught_up += round(steps)
        own = dict(_gains_in_a_round(rest))
        of_outer = {name for each in nest.rests[depth + 1 :] for name, _ in _gains_in_a_round(each)}
        for count in counts:
            if count.name in own:
                count.set(count.value + own[count.name] * round(steps / (rest.in_a_round or 1)))
            elif count.name not in of_outer:
                count.set(count.value + round(steps * gains.get(count.key, 0)))

    def report(self) -> Lag | None:
        return self._lag


def _counts(step: int) -> frozenset[str]:
    """Return the names that the loops only add to, and will go on adding to."""
    spots = spots_ahead(own_objects(is_read_class), step)
    changing = spots[0].place.values.changing if spots else {}
    unsteady = (each.node for each in spots if isinstance(each.node, ast.For) or _may_end(each))
    others = {name for e in unsteady if isinstance(e, ast.stmt) for name in assigned_by(e)}
    rising = (name for name, kind in changing.items() if kind is Rising)
    return frozenset(name for name in rising if name.strip("'") not in others)


def _may_end(spot: Spot) -> bool:
    """Return whether it lies behind a test such as ``if length < 4096``."""
    when = spot.place.when
    return when.holds is not False and any(not each.is_periodic for each in when.gauges)


def _is_cut(rest: Rest, event: events.LoopCut) -> bool:
    """A frame may have several ``while`` loops."""
    if isinstance(node := rest.node, ast.While):
        return rest.number == event.number and node.lineno <= event.line <= (node.end_lineno or 0)
    return rest.number == event.number


def _gains_in_a_round(rest: Rest) -> Iterator[tuple[str, int]]:
    """Yield what a loop's own body always adds to a count, as in ``epoch += 1``."""
    for node in rest.node.body if rest.node else ():
        match node:
            case ast.AugAssign(target, ast.Add(), ast.Constant(int(gain))):
                name = name_of(target) or ""
                yield repr(name) if isinstance(target, ast.Subscript) else name, gain
