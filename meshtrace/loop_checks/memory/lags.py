"""Finds steps that the real job would take in another way, since a count of the script's lags.

Once a loop is cut short, the script's own counts lack the steps that were left out. A test such as
``if step >= 2000`` may then choose a way that needs more memory than the real one.
"""

import ast
import math
import operator
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.loop_checks.ahead.conditions import COMPARISONS, Count, Rising, is_number
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.length import Length
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead, spots_behind
from meshtrace.loop_checks.ahead.walk import Spot, unpacked
from meshtrace.loop_checks.memory.check import Lag
from meshtrace.tracing.rank import Rank, RankObserver

_OF_A_RATE = re.compile(r"(?i)(?<![a-z])(lr|learning_rate|momentum|weight_decay)(?![a-z])")


class Lags(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._length, self._lag = Length(), Lag(0, None)

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        self._length.see_step(step)
        if last - LOOKS_IN_A_ROW < step < last:
            self._length.see_counts(step)
        elif step >= last and not self._lag.source:
            self._length.look(step, is_cut=True)
            self._lag = Lag(step + (step == last), self._test_that_lags(step))

    def _test_that_lags(self, step: int) -> str | None:
        real = self._length.real_step(step)
        spots = spots_ahead(own_objects(is_read_class), step)
        spots += spots_behind(spots[0].place.values) if spots else ()
        loops = (each.node for each in spots if isinstance(each.node, ast.For))
        targets = {name for loop in loops for name, _ in unpacked(loop.target, None)}
        tests = (each for each in _tests_in(spots) if _flips(each, step, real, targets))
        return next((each.source for each in tests), None)

    def report(self) -> Lag | None:
        return self._lag if self._lag.source and self.rank.exit else None


def _tests_in(spots: Sequence[Spot]) -> Iterator[Spot]:
    """Yield the comparisons, but for those that only choose a learning rate or print."""
    statements = (each.node for each in spots if isinstance(each.node, ast.stmt))
    harmless = {part for each in filter(_is_harmless, statements) for part in ast.walk(each)}
    for spot in spots:
        is_a_test = isinstance(spot.node, ast.Compare) and spot.node not in harmless
        if is_a_test and not _OF_A_RATE.search(spot.place.codes[0].co_name):
            yield spot


def _is_harmless(node: ast.stmt) -> bool:
    match node:
        case ast.If(_, body, orelse):
            return all(map(_is_harmless, (*body, *orelse)))
        case ast.For(_, _, body):
            return all(map(_is_harmless, body))
        case ast.Assign([target]) | ast.AugAssign(target):
            return bool(_OF_A_RATE.search(name_of(target) or ""))
        case ast.Expr(ast.Call(function)):
            return name_of(function) in ("print", "info")
    return False


def _flips(spot: Spot, step: int, real: float, targets: set[str]) -> bool:
    """Return whether a comparison's result changes in the steps that were left out."""
    node = cast(ast.Compare, spot.node)
    parts = [node.left, *node.comparators]
    now = list(map(spot.place.value_of, parts))
    later = [
        value if name_of(part) in targets else _in_the_real_job(value, step, real)
        for part, value in zip(parts, now, strict=True)
    ]
    pairs = zip(node.ops, pairwise(now), pairwise(later), strict=True)
    return any(_changes(*each) for each in pairs)


def _changes(op: ast.cmpop, now: tuple[Any, Any], later: tuple[Any, Any]) -> bool:
    """A test for equality has held on the way if the two numbers have passed each other."""
    if type(op) not in COMPARISONS or not all(map(is_number, now)):
        return False
    tests = (
        (operator.lt, operator.gt)
        if isinstance(op, ast.Eq | ast.NotEq)
        else [COMPARISONS[type(op)]]
    )
    return any(test(*now) != test(*later) for test in tests)


def _in_the_real_job(value: Any, step: int, real: float) -> Any:
    """Raise what may be a count of all steps so far, or of all their tokens."""
    if type(value) in (Count, Rising) and abs(value - step) <= 1:
        return value + real - step
    return value * real / step if type(value) is Rising and value > step else value
