"""Goes through a block of the script, and through the user's functions that it calls."""

import ast
import dataclasses
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.conditions import (
    ALWAYS,
    UNSURE,
    Condition,
    Gauge,
    Remainder,
    truth_of,
)
from meshtrace.loop_checks.ahead.members import UNKNOWN, Scope
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES, Values

#: How many calls deep the code is read.
_MAX_DEPTH = 6
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Place(NamedTuple):
    """Where some code lies, and what it takes for that to run."""

    values: Values
    scope: Scope
    #: Its function, and then those that have called it or are running.
    codes: tuple[CodeType, ...]
    #: All the tests around it, together and each by itself.
    when: Condition = ALWAYS
    tests: tuple["Spot", ...] = ()
    #: The running loops that must end first, the outermost first. None for one of unknown length.
    loops: tuple[Gauge | None, ...] = ()
    has_gradients: bool = True
    #: The line that its function is at, if that is running.
    line: int | None = None
    #: 0 outside the outermost loop, 1 inside it, and one more with each call.
    depth: int = 0
    #: How many times it is read, once for each round of the short loops around it.
    copies: int = 1

    def value_of(self, node: ast.AST | None) -> Any:
        return self.values.of(node, self.scope)

    def holds_the_line(self, node: ast.stmt) -> bool:
        return self.line is not None and node.lineno <= self.line <= (node.end_lineno or 0)

    def where(self, test: ast.expr, holds: bool) -> "Place":
        condition = truth_of(self.value_of(test))
        when = self.when & (condition if holds else ~condition)
        return self._replace(when=when, tests=(*self.tests, Spot(test, self)))


class Spot(NamedTuple):
    """A statement or an expression that a later step may run."""

    node: ast.stmt | ast.expr
    place: Place

    @property
    def source(self) -> str:
        return frames.source_name(self.place.codes[0].co_filename, self.node.lineno)

    @property
    def waits(self) -> bool:
        """Whether it does not run yet, and will once a count has risen."""
        when = self.place.when
        return not when.holds and any(e.goal is None or e.now <= e.goal for e in when.gauges)


def spots_in(block: Sequence[ast.stmt], place: Place) -> Iterator[Spot]:
    for node in block:
        yield from _visit(node, place)
        match node:
            # A running function's own return ends the training, as a break does.
            case ast.If(test, [*_, ast.Continue() | ast.Return() as last]):
                if isinstance(last, ast.Continue) or place.line is None:
                    place = place.where(test, False)


def _visit(node: ast.AST, place: Place) -> Iterator[Spot]:
    if isinstance(node, _DEFINITIONS):
        return
    if isinstance(node, ast.stmt | ast.expr):
        yield Spot(node, place)
    match node:
        case ast.For() | ast.While() if place.holds_the_line(node):
            yield from spots_in(node.body, place._replace(loops=place.loops[1:], depth=1))
        case ast.For(target, items, body):
            yield from _visit(items, place)
            for each in _rounds(target, items, place):
                yield from spots_in(body, each)
        case ast.ListComp(body, [ast.comprehension(target, items)]):
            yield from _visit(items, place)
            for each in _rounds(target, items, place):
                yield from _visit(body, each)
        case ast.If(test, body, orelse) | ast.While(test, body, orelse):
            yield from _visit(test, place)
            for block, holds in ((body, True), (orelse, False)):
                is_taken = any(map(place.holds_the_line, block))
                yield from spots_in(block, place if is_taken else place.where(test, holds))
        case ast.IfExp(test, body, orelse):
            yield from _visit(test, place)
            yield from _visit(body, place.where(test, True))
            yield from _visit(orelse, place.where(test, False))
        case ast.BoolOp(op, parts):
            for part in parts:
                yield from _visit(part, place)
                place = place.where(part, isinstance(op, ast.And))
        case ast.With() if turns_gradients_off(node):
            yield from _parts(node, place._replace(has_gradients=False))
        case ast.Match(subject, cases):
            yield from _visit(subject, place)
            for branch in cases:
                yield from _case(subject, branch, place)
        case ast.ExceptHandler(kind, _, body):
            # Of all exceptions, only the end of the data is sure to come.
            is_due = getattr(kind, "id", None) == "StopIteration"
            yield from spots_in(body if is_due else (), place._replace(when=place.when & UNSURE))
        case _:
            yield from _parts(node, place)
            yield from _effects(node, place)


def _case(subject: ast.expr, branch: ast.match_case, place: Place) -> Iterator[Spot]:
    inside = place.where(branch.guard, True) if branch.guard else place
    if isinstance(branch.pattern, ast.MatchValue) and not any(
        map(place.holds_the_line, branch.body)
    ):
        test = ast.Compare(subject, [ast.Eq()], [branch.pattern.value])
        inside = inside.where(ast.copy_location(test, branch.pattern), True)
    return spots_in(branch.body, inside._replace(when=inside.when & UNSURE))


def turns_gradients_off(node: ast.With) -> bool:
    return any(re.search("no_grad|inference_mode", ast.unparse(each)) for each in node.items)


def _parts(node: ast.AST, place: Place) -> Iterator[Spot]:
    for _, field in ast.iter_fields(node):
        parts = [e for e in (field if type(field) is list else [field]) if isinstance(e, ast.AST)]
        if parts and isinstance(parts[0], ast.stmt):
            yield from spots_in(parts, place)  # type: ignore[arg-type]
        else:
            yield from (spot for part in parts for spot in _visit(part, place))


def _effects(node: ast.AST, place: Place) -> Iterator[Spot]:
    """Follow a call, and note an assignment.

    A running function keeps its true values, except that a flag is replaced by its condition.
    """
    match node:
        case ast.Assign([ast.Name(name)], source):
            value = place.value_of(source)
            is_unset = place.line is None and place.scope.get(name) is UNKNOWN
            if is_unset or type(value) in (Condition, Remainder):
                place.scope[name] = value
        case ast.Assign([ast.Subscript(owner, key)], value):
            method = ast.Attribute(owner, "__setitem__")
            yield from _effects(ast.Call(method, [key, value], []), place)
        case ast.Call() if place.depth < _MAX_DEPTH and (
            call := place.values.call_of(node, place.scope)
        ):
            inside = place._replace(
                scope=call.scope,
                codes=(call.code, *place.codes),
                has_gradients=place.has_gradients and call.has_gradients,
                line=None,
                depth=place.depth + 1,
            )
            if call.code in place.codes:
                place.values.arguments[call.code] = call.scope
            else:
                yield from spots_in(call.body, inside)


def _rounds(target: ast.expr, items: ast.expr, place: Place) -> Iterator[Place]:
    """Yield the place of each round of a loop over a few known items, or else one for all."""
    known = place.value_of(items)
    known = members.entries(known, "keys", MAX_ENTRIES) or known
    is_known = type(known) in (list, tuple) and 0 < len(known) * place.copies <= MAX_ENTRIES
    for value in known if is_known else [UNKNOWN]:
        names = dict(unpacked(target, value))
        changing = {k: kind for k, kind in place.values.changing.items() if k not in names}
        yield place._replace(
            values=dataclasses.replace(place.values, changing=changing),
            scope=ChainMap(names, place.scope),
            copies=place.copies * (len(known) if is_known else 1),
            when=place.when if is_known else place.when & UNSURE,
        )


def unpacked(target: ast.expr, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    for number, part in enumerate(target.elts) if isinstance(target, ast.Tuple) else ():
        yield from unpacked(part, members.item(value, number))
