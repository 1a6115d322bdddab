"""How many steps each round of a loop over stages has, by the source of the loops inside it."""

import ast
import math
from collections import ChainMap
from collections.abc import Hashable, Sequence

from meshtrace.loop_checks.ahead.conditions import Count, Restarting, Rising
from meshtrace.loop_checks.ahead.counts import Counts
from meshtrace.loop_checks.ahead.futures import Future
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.members import UNKNOWN, Scope
from meshtrace.loop_checks.ahead.spans import Loop, Size
from meshtrace.loop_checks.ahead.stages import Stages
from meshtrace.loop_checks.ahead.stops import RunningLoop, Stops
from meshtrace.loop_checks.ahead.walk import Place, Spot

_AS_IT_IS = Future(lambda node, value: value)


class StageSizes:
    def __init__(
        self, stops: Stops, counts: Counts, inner: Sequence[tuple[RunningLoop, Loop]]
    ) -> None:
        """``inner`` lists the running loops inside the stage loop, the outermost first."""
        self._stops, self._counts, self._inner = stops, counts, inner

    def of(self, stages: Stages, *, is_a_range: bool) -> list[Size]:
        """Return the size of this round and of each later one, or nothing if any is unknown.

        A range whose next round is like this one is taken to count epochs.
        """
        sizes, outline = [self._size(stages.now)], _outline(stages.now)
        for spots in stages.later if sizes[0] else ():
            sizes.append(self._size(spots) if _outline(spots) == outline else None)
            if not sizes[-1] or (is_a_range and sizes == sizes[:1] * 2):
                return []
        return list(filter(None, sizes))

    def _size(self, spots: Sequence[Spot]) -> Size | None:
        steps, end = self._inner[-1][1].likely, math.inf
        for running, loop in reversed(self._inner):
            places = [each.place for each in spots if each.node is running.node]
            if len(places) != 1:
                return None
            items = math.inf
            if isinstance(running.node, ast.For):
                items = _length(running.node.iter, places[0])
            there = self._with_limits_of(places[0].scope, running)
            limits = self._counts.limits_of(there, self._stops, is_last=True)
            was_read = (math.isfinite(each) for each in loop.limits)
            if any(was and math.isinf(now) for was, now in zip(was_read, limits, strict=True)):
                return None
            steps = min(steps * min(items, limits.past + 1 + limits.left), limits.whole)
            end = min(end, limits.to_the_end)
        return Size(steps, end) if min(steps, end) < math.inf else None

    def _with_limits_of(self, scope: Scope, loop: RunningLoop) -> RunningLoop:
        """Return a loop whose tests have its present counts, and the limits of another round.

        A limit that the round works out from a count is not known.
        """
        names = {name for running, _ in self._inner for name in running.counters}
        unknown = {name: UNKNOWN for name, value in scope.items() if issubclass(type(value), Count)}
        stops = []
        for stop in loop.stops:
            counts = {name: stop.scope[name] for name in names if name in stop.scope}
            stops.append(stop._replace(scope=ChainMap(counts, unknown, scope)))
        return loop._replace(stops=stops)


def _outline(spots: Sequence[Spot]) -> set[Hashable]:
    """Return the loops that a round runs, and the settings that decide its updates and leaks."""
    found: set[Hashable] = {node for node, _ in spots if isinstance(node, ast.For | ast.While)}
    of_loops = {node.test for node, _ in spots if isinstance(node, ast.While)}
    for node, place in spots:
        if isinstance(node, ast.Call) and name_of(node.func) in ("backward", "step", "append"):
            tests = (each for each in place.tests if each.node not in of_loops)
            parts = ((part, test.place) for test in tests for part in ast.walk(test.node))
            values = (at.value_of(part) for part, at in parts)
            found.add((node, *(each for each in values if type(each) in (int, bool, str))))
    return found


def _length(items: ast.expr, place: Place) -> float:
    """Return how many items an expression gives, or infinity."""
    match items:
        case ast.Call(function, [first, *others] as args):
            name, numbers = name_of(function), [_number(each, place) for each in args]
            if name in ("range", "trange") and None not in numbers:
                return len(range(*numbers))  # type: ignore[arg-type]
            if name == "islice" and len(others) == 1 and numbers[1] is not None:
                return min(_length(first, place), numbers[1])
            if name in ("enumerate", "tqdm", "iter", "zip"):
                return min(_length(each, place) for each in (args if name == "zip" else [first]))
    size = _AS_IT_IS.of(ast.Call(ast.Name("len"), [items], []), place.scope)
    return size if type(size) is int else math.inf


def _number(node: ast.expr, place: Place) -> int | None:
    """Return an integer, unless it follows from a count that is still to change."""
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    if any(type(place.value_of(each)) in (Rising, Restarting) for each in names):
        return None
    return value if type(value := _AS_IT_IS.of(node, place.scope)) is int else None
