"""How long it takes until a test of the clock ends the loops."""

import ast
import bisect
import datetime
import operator
import time
import timeit
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType
from typing import Any

from meshtrace._torch import frames
from meshtrace.capture.variables import attributes
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.conditions import Rising
from meshtrace.loop_checks.ahead.futures import Future, calculated, truth
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.members import Scope
from meshtrace.loop_checks.ahead.stops import Stop, Stops

#: No job runs for this many seconds.
_NEVER = 1 << 30
_CLOCKS = {
    **{name: name for name in ("time", "monotonic", "perf_counter")},
    "default_timer": "perf_counter",
    "now": "time",
}


class _Reading(float):
    """What a clock gives while a sum of times is worked out."""


class _Clock:
    def __init__(self, stops: Stops) -> None:
        # A cycle would keep the script's variables alive.
        self.stops = stops.read_by(partial(_Later, clock=weakref.proxy(self)))
        self.seconds = 0
        self.is_adding_up = False
        self._at_first = cache(lambda name: getattr(time, name)())

    def read(self, name: str) -> float:
        return (_Reading if self.is_adding_up else float)(self._at_first(name) + self.seconds)

    def is_taken(self, stop: Stop, seconds: int) -> bool:
        """A test such as ``step % 100 == 0`` is taken to hold."""
        self.seconds = seconds
        counts = self.stops.changing.union(*(each.counters for each in self.stops.loops))
        return self.stops.is_taken(stop, lambda e, n: Rising(n) if name_of(e) in counts else n)


@dataclass(frozen=True)
class _Later(Future):
    """Dates and spans of time are read as seconds."""

    clock: _Clock = field(kw_only=True)

    def _of(self, node: ast.expr | None, scope: Scope) -> Any:
        match node:
            case ast.Attribute(owner, "seconds") if type(span := self.of(owner, scope)) is float:
                return span
            case ast.BinOp(left, ast.Sub(), right) if self.clock.is_adding_up:
                if type(self.of(left, scope)) is type(self.of(right, scope)) is _Reading:
                    return self.clock.seconds
        return super()._of(node, scope)

    def _found(self, node: ast.expr, value: Any) -> Any:
        if type(value) is datetime.datetime:
            value = value.timestamp()
        elif type(value) is datetime.timedelta:
            value = value.total_seconds()
        gain = self.clock.stops.added_to(name_of(node))
        if gain and type(value) is float and not self.clock.is_adding_up:
            return calculated(operator.add, value, self._added_up(*gain))
        return super()._found(node, value)

    def _is_carried(self, value: Any) -> bool:
        return truth(value) is not None

    def _added_up(self, amount: ast.expr, scope: Scope) -> Any:
        """Return what ``total += amount`` will have added, if that is the time between readings."""
        self.clock.is_adding_up = True
        try:
            return self.of(amount, scope)
        finally:
            self.clock.is_adding_up = False

    def _is_pythons(self, function: ast.expr, scope: Scope) -> bool:
        """Return False for a method such as ``timer.time``."""
        if not isinstance(function, ast.Attribute):
            return True
        return self.of(function.value, scope) in (time, timeit, datetime.datetime)

    def _called(self, node: ast.Call, scope: Scope) -> Any:
        name, function = name_of(node.func), self.of(node.func, scope)
        if members.bound(function) is not None:
            return super()._called(node, scope)
        if name in _CLOCKS and self._is_pythons(node.func, scope):
            return self.clock.read(_CLOCKS[name])
        if function is datetime.timedelta:
            keywords = {each.arg: self.of(each.value, scope) for each in node.keywords if each.arg}
            return function(*(self.of(e, scope) for e in node.args), **keywords).total_seconds()
        return super()._called(node, scope)


def time_limits(stops: Stops) -> Iterator[tuple[float, int]]:
    """Yield the seconds until each test of the clock ends a loop, and the depth of that test."""
    clock = _Clock(stops)
    for stop in (stop for loop in stops.loops for stop in loop.stops):
        if (test := partial(clock.is_taken, stop))(_NEVER) and not test(0):
            yield bisect.bisect_left(range(_NEVER), True, key=test), stop.depth


def lightnings_limits(running: Sequence[FrameType]) -> Iterator[tuple[float, int]]:
    """The same for ``max_time``, whose test goes through too much of Lightning to be read.

    The innermost loop is that over batches, and the one around it that over epochs.
    """
    owners = (frames.variables_of(each).get("self") for each in running)
    lists = (attributes(each).get("callbacks") for each in owners)
    for callback in next((each for each in lists if type(each) is list), ()):
        names = (f"{each.__module__}.{each.__name__}" for each in type(callback).__mro__)
        is_a_timer = any(each.endswith(".callbacks.timer.Timer") for each in names)
        if is_a_timer and (seconds := callback.time_remaining()) is not None:
            yield seconds, -1 if vars(callback).get("_interval") == "step" else -2
