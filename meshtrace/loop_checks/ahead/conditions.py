"""Whether a condition holds now, and which counts will change that."""

import ast
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeGuard

COMPARISONS: Mapping[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
SCALARS = (bool, int, float, str, type(None))


class Count(int):
    """A number that the loop changes, such as a length."""


class Rising(Count):
    """A count that never goes back, such as that of all steps."""


class Restarting(Count):
    """A count that starts again in each round of an outer loop."""


class Varying(str):
    """A text that the loop changes, such as the name of a task."""


class Gauge(NamedTuple):
    """A count on its way to a number, as in ``len(bank) > 4096`` or ``step % 500 == 0``."""

    #: It tells the same gauge at two moments.
    place: Hashable
    now: int
    #: None if the number could not be looked up.
    goal: float | None
    #: Whether the condition changes back afterwards.
    is_periodic: bool = False


def times_to_go(before: Gauge | None, gauge: Gauge) -> float | None:
    """Return how often a gauge must rise as it has since ``before``, to reach its goal."""
    if before is None or gauge.goal is None or before.goal != gauge.goal:
        return None
    if not before.now < gauge.now <= gauge.goal < float("inf"):
        return None
    return (gauge.goal - gauge.now) / (gauge.now - before.now)


class Condition(NamedTuple):
    #: None if that is not known.
    holds: bool | None
    #: It changes when these reach their goals.
    gauges: tuple[Gauge, ...] = ()
    #: Whether it stays as it is for good.
    is_fixed: bool = False

    @property
    def is_dead(self) -> bool:
        return self.holds is False and self.is_fixed

    def __invert__(self) -> "Condition":
        return self if self.holds is None else self._replace(holds=not self.holds)

    def __and__(self, other: "Condition") -> "Condition":
        if self.is_dead or other.is_dead:
            return ~ALWAYS
        if self.holds and other.holds:
            return Condition(True, self.gauges + other.gauges, self.is_fixed and other.is_fixed)
        if False in (self.holds, other.holds):
            return Condition(
                False, tuple(g for e in (self, other) if not e.holds for g in e.gauges)
            )
        return Condition(None, self.gauges + other.gauges)

    def __or__(self, other: "Condition") -> "Condition":
        return ~(~self & ~other)


class Remainder(NamedTuple):
    """The value of ``count % period``."""

    gauge: Gauge


ALWAYS, UNSURE = Condition(True, is_fixed=True), Condition(None)


def is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float, Count, Rising, Restarting)


def truth_of(value: Any) -> Condition:
    if type(value) is Condition:
        return value
    if type(value) is Remainder:
        return Condition(None, (value.gauge,))
    return Condition(bool(value), is_fixed=True) if type(value) in SCALARS else UNSURE


def compared(left: Any, op: ast.cmpop, right: Any, place: Hashable) -> Condition:
    """``place`` names the gauge, if one of the two is a count."""
    if type(left) is Remainder:
        return truth_of(left)
    if (test := COMPARISONS.get(type(op))) is None:
        return UNSURE
    if issubclass(type(left), Count):
        return _counted(left, test, right, place)
    if issubclass(type(right), Count):
        return _counted(right, lambda count, goal: test(goal, count), left, place)
    are_numbers = is_number(left) and is_number(right)
    are_alike = test in (operator.eq, operator.ne) and {type(left), type(right)} <= set(SCALARS)
    return truth_of(test(left, right)) if are_numbers or are_alike else UNSURE


def _counted(
    count: Count, test: Callable[[Any, Any], bool], goal: Any, place: Hashable
) -> Condition:
    restarts = type(count) is Restarting
    if not is_number(goal):
        return Condition(None, (Gauge(place, count, None, is_periodic=restarts),))
    holds = test(count, goal)
    if count <= goal and any(test(each, goal) != holds for each in (goal, goal + 1)):
        return Condition(holds, (Gauge(place, count, goal, is_periodic=restarts),))
    return UNSURE if restarts else Condition(holds, is_fixed=type(count) is Rising)
