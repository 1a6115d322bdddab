"""Finds the integers that the running loops keep adding to, such as counts of steps."""

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead.conditions import truth_of
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.sources import running_frames
from meshtrace.loop_checks.ahead.walk import Place, Spot


class Tally(NamedTuple):
    """It may hold a frame of the script's, and so must not outlive the step."""

    #: The same variable has the same key in each step.
    key: Hashable
    value: int
    set: Callable[[int], None]
    #: The statements that add to it.
    sums: Sequence[ast.stmt] = ()


def tallies_in(spots: Sequence[Spot]) -> list[Tally]:
    """Leave out one that the loops also set in another way, or add to only for a while."""
    found, others = dict[Hashable, Tally](), set[Hashable]()
    lasting = _lasting_tests(spots)
    for node, place in spots:
        for target in _targets_of(node):
            is_a_sum = _is_a_sum(node) and not _may_end(place, lasting)
            if (tally := _tally(target, place)) and is_a_sum and isinstance(node, ast.stmt):
                known = found.get(tally.key, tally)
                found[tally.key] = known._replace(sums=(*known.sums, node))
            elif tally:
                others.add(tally.key)
    return [each for each in found.values() if each.key not in others]


def _targets_of(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Assign(targets):
            pass
        case (
            ast.AugAssign(target) | ast.AnnAssign(target) | ast.For(target) | ast.NamedExpr(target)
        ):
            targets = [target]
        case _:
            return
    parts = (part for each in targets for part in ast.walk(each) if isinstance(part, ast.expr))
    yield from (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))


def _is_a_sum(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign(_, ast.Add()):
            return True
        case ast.Assign([target], ast.BinOp(left, ast.Add())):
            return ast.unparse(target) == ast.unparse(left)
    return False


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
        if is_owner and type(value := frames.variables_of(frame).get(name)) is int:
            return Tally((frame.f_code, name), value, partial(frames.set_variable, frame, name))
    return None


def _entry(members: Any, key: str) -> Tally | None:
    if type(members) is dict and type(value := members.get(key)) is int:
        return Tally((id(members), key), value, partial(members.__setitem__, key))
    return None
