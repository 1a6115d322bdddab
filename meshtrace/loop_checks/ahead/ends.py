"""The steps at which the first epoch ends, and the job, as by ``if step >= max_steps: break``."""

import ast
import math
from collections.abc import Iterator, Sequence

from meshtrace.loop_checks.ahead.conditions import Gauge, times_to_go, truth_of
from meshtrace.loop_checks.ahead.spots import loaders_ends
from meshtrace.loop_checks.ahead.walk import Spot


class Ends:
    def __init__(self) -> None:
        #: None unless two looks have shown a count on its way to such a test.
        self.last_step: int | None = None
        #: The last step of the epoch of the first looks. It is infinite if the job has epochs and
        #: does not tell their length, and None if it has none.
        self.epoch: float | None = None
        self._step, self._earlier = 0, dict[object, Gauge]()

    def look(self, spots: Sequence[Spot], step: int) -> None:
        """Each count is taken to go on rising as it has since the look before."""
        ways_out = list(_ways_out(spots))
        times = ([times_to_go(self._earlier.get(e.place), e) for e in way] for way in ways_out)
        if known := [max(filter(None, each), default=0) for each in times if None not in each]:
            self.last_step = step + int(min(known) * (step - self._step))
        batches = [] if self.epoch not in (None, math.inf) else _batches(spots)
        rounds = [times_to_go(self._earlier.get(e.place), e) if e else None for e in batches]
        if batches:
            self.epoch = step + max(filter(None, rounds), default=math.inf) * (step - self._step)
        gauges = (*(each for way in ways_out for each in way), *filter(None, batches))
        self._step, self._earlier = step, {each.place: each for each in gauges}


def _batches(spots: Sequence[Spot]) -> list[Gauge | None]:
    """Return what counts an epoch's batches: the inner one of two loops, or else the loaders."""
    loops = max((each.place.loops for each in spots), key=len, default=())
    return [loops[-1]] if len(loops) > 1 else loaders_ends()


def _ways_out(spots: Sequence[Spot]) -> Iterator[Sequence[Gauge]]:
    for node, place in spots:
        gauges: Sequence[Gauge] = ()
        if isinstance(node, ast.While) and place.holds_the_line(node) and not place.depth:
            gauges = [e for e in truth_of(place.value_of(node.test)).gauges if e.goal][:1]
        elif place.line is not None and place.when.holds is False and _leaves(node):
            gauges = place.when.gauges
        if lasting := [each for each in gauges if not each.is_periodic]:
            yield lasting


def _leaves(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("exit") | ast.Attribute(_, "exit")):
            return True
    return isinstance(node, ast.Break | ast.Return)
