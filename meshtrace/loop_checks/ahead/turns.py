"""The places at which a loop's code goes another way, once a count has risen far enough."""

import ast
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from meshtrace.loop_checks.ahead.conditions import Condition, Count, Gauge, Rising, truth_of
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES
from meshtrace.loop_checks.ahead.walk import Spot


class Turn(NamedTuple):
    """A statement that runs, or a value that an expression has, only under a condition."""

    key: Hashable
    #: The expression that decides it.
    test: Spot
    when: Condition
    #: Whether it leaves a setting changed for good, even if its test holds only now and then.
    lasts: bool = False

    @property
    def source(self) -> str:
        return self.test.source

    @property
    def awaited(self) -> Sequence[Gauge]:
        """The gauges that must first reach their goals."""
        holds, gauges, _ = self.when
        if any(each.is_periodic for each in gauges) and self.lasts and holds is not True:
            return [each for each in gauges if each.goal and each.now < each.goal]
        if holds is False:
            return [each for each in gauges if not each.is_periodic]
        is_once = holds is None and not any(each.is_periodic for each in gauges)
        return gauges if is_once and _is_an_equation(self.test.node) else ()

    @property
    def is_taken(self) -> bool:
        """One that cannot be worked out is taken to be."""
        is_periodic = any(each.is_periodic for each in self.when.gauges)
        return self.when.holds or not (self.when.holds is False or is_periodic or self.awaited)


def turns_at(spot: Spot) -> Iterator[Turn]:
    node, place = spot
    match node:
        case ast.Expr() | ast.Assign() | ast.AugAssign() | ast.Return() | ast.Delete():
            tests = reversed(place.tests if place.when.gauges else ())
            test = next((e for e in tests if truth_of(e.place.value_of(e.node)).gauges), spot)
            yield Turn(node, test, place.when, _changes_a_setting(spot))
        case ast.IfExp(test):
            yield from _both_ways(test, spot)
        case ast.Compare() | ast.Call(ast.Name("min"), [_, _]):
            yield from _both_ways(node if isinstance(node, ast.Compare) else _is_capped(node), spot)
        case ast.Subscript(table, index, ast.Load()) | ast.Call(
            ast.Attribute(table, "get"), [index, *_]
        ):
            yield from _entries(place.value_of(table), index, spot)


def _both_ways(test: ast.expr, spot: Spot) -> Iterator[Turn]:
    for holds in (True, False):
        yield Turn((spot.node, holds), Spot(test, spot.place), spot.place.where(test, holds).when)


def _is_capped(call: ast.Call) -> ast.expr:
    first, second = call.args
    return ast.copy_location(ast.Compare(first, [ast.GtE()], [second]), call)


def _entries(table: Any, index: ast.expr, spot: Spot) -> Iterator[Turn]:
    """Yield the largest size in a table that a count goes through, as in ``sizes[epoch]``."""
    if type(table) not in (list, tuple, dict) or not 0 < len(table) <= MAX_ENTRIES:
        return
    sizes = table if type(table) is dict else dict(enumerate(table))
    now = spot.place.value_of(index)
    if type(now) in (Count, Rising) and all(type(e) is int for e in (*sizes, *sizes.values())):
        goal = max(sizes, key=sizes.__getitem__)
        gauges = (Gauge(spot.node, now, goal),) if now < goal else ()
        when = Condition(sizes.get(now) == sizes[goal], gauges)
        yield Turn(spot.node, Spot(index, spot.place), spot.place.when & when)


def _changes_a_setting(spot: Spot) -> bool:
    match spot.node:
        case ast.Assign([target], ast.Constant(int(new))):
            old = spot.place.values.present(target, spot.place.scope)
            return isinstance(old, int) and old != new and bool(new or type(new) is bool)
    return False


def _is_an_equation(test: ast.AST) -> bool:
    """Return whether it holds in one step alone, unless that is the last of some items."""
    parts = list(ast.walk(test))
    return any(isinstance(each, ast.Eq) for each in parts) and "len" not in map(name_of, parts)
