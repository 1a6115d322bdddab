"""Finds the numbers that the running loops keep changing, such as counts of steps."""

import ast
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead.conditions import is_number, truth_of
from meshtrace.loop_checks.ahead.guarded import added_by, name_of, targets_of
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.sources import running_frames
from meshtrace.loop_checks.ahead.walk import Place, Spot


class Tally(NamedTuple):
    """It may hold a frame of the script's, and so must not outlive the step."""

    #: The same variable has the same key in each step.
    key: tuple[Hashable, str]
    value: float
    set: Callable[[float], None]
    #: The statements that assign it.
    changes: Sequence[Spot] = ()

    @property
    def name(self) -> str:
        return self.key[1]


def sums_in(spots: Sequence[Spot]) -> list[Tally]:
    """Return the integers that the loops only add to, and not just for a while."""
    lasting = _lasting_tests(spots)
    return [
        each
        for each in _tallies_in(spots)
        if type(each.value) is int
        and all(added_by(node) and not _may_end(place, lasting) for node, place in each.changes)
    ]


def scheduled_in(spots: Sequence[Spot]) -> list[Tally]:
    """Return those that go on changing by a rule, and neither start again nor follow the data."""

    def builds_on_itself(node: ast.AST, name: str) -> bool:
        read = ast.walk(node.value) if isinstance(node, ast.Assign) else ()
        return isinstance(node, ast.AugAssign) or name in map(name_of, read)

    return [
        each
        for each in _tallies_in(spots)
        if all(builds_on_itself(node, each.name) for node, _ in each.changes)
        and any(_will_change(spot, each.value) for spot in each.changes)
    ]


def _will_change(spot: Spot, now: float) -> bool:
    node, place = spot
    value = place.values.present(getattr(node, "value", node), place.scope)
    is_due = place.when.holds or any(each.is_periodic for each in place.when.gauges)
    same = now if isinstance(node, ast.Assign) else 0
    return is_due and is_number(value) and value != same


def _tallies_in(spots: Sequence[Spot]) -> list[Tally]:
    found = dict[Hashable, Tally]()
    for spot in spots:
        for tally in filter(None, (_tally(each, spot.place) for each in targets_of(spot.node))):
            known = found.get(tally.key, tally)
            found[tally.key] = known._replace(changes=(*known.changes, spot))
    return list(found.values())


def _lasting_tests(spots: Sequence[Spot]) -> set[ast.expr]:
    """Return the tests that hold for as long as their loops run."""
    found = set()
    for node, _ in spots:
        match node:
            case ast.While(test) | ast.If(test, [*_, ast.Return()]):
                found.add(test)
    return found


def _may_end(place: Place, lasting: set[ast.expr]) -> bool:
    """Return whether some code lies behind a test such as ``if length < 4096``."""
    tests = (truth_of(at.value_of(test)) for test, at in place.tests if test not in lasting)
    return any(not gauge.is_periodic for each in tests for gauge in each.gauges)


def _tally(target: ast.expr, place: Place) -> Tally | None:
    match target:
        case ast.Name(name):
            return _variable(name, place)
        case ast.Attribute(owner, name) if (value := place.value_of(owner)) is not UNKNOWN:
            return _entry(getattr(value, "__dict__", None), name)
        case ast.Subscript(owner, ast.Constant(str(key))):
            return _entry(place.value_of(owner), key)
    return None


def _variable(name: str, place: Place) -> Tally | None:
    """Of a function's own variables, only those of a running one count."""
    code = place.codes[0]
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        scope: Any = place.scope
        while hasattr(scope, "maps"):
            scope = scope.maps[-1]
        return _entry(scope, name)
    is_shared = name in code.co_freevars
    for frame in running_frames():
        is_owner = name in frame.f_code.co_cellvars if is_shared else frame.f_code is code
        if is_owner and is_number(value := frames.variables_of(frame).get(name)):
            return Tally((frame.f_code, name), value, partial(frames.set_variable, frame, name))
    return None


def _entry(members: Any, key: str) -> Tally | None:
    if type(members) is dict and is_number(value := members.get(key)):
        return Tally((id(members), key), value, partial(members.__setitem__, key))
    return None
