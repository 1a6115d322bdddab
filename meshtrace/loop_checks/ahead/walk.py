"""Goes through the code that the running loops repeat, and through the functions that it calls."""

import ast
import dataclasses
import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace._torch.loaders import LoaderIterator, batches_left
from meshtrace.capture.hand_updates import living
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.conditions import (
    ALWAYS,
    UNSURE,
    Condition,
    Count,
    Gauge,
    Remainder,
    Restarting,
    Rising,
    truth_of,
)
from meshtrace.loop_checks.ahead.hooks import hooks_of
from meshtrace.loop_checks.ahead.members import UNKNOWN, Call, Scope
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES, Values
from meshtrace.tracing.following.syntax import body_of
from meshtrace.tracing.later.leaving import rounds_left_in

#: How many calls deep the code is read, and how many of its nodes in all.
_MAX_DEPTH, _MAX_NODES = 6, 50_000
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Place(NamedTuple):
    """Where some code lies, and what it takes for that to run."""

    values: Values
    scope: Scope
    #: Its function, and then those that have called it or are running.
    codes: tuple[CodeType, ...]
    #: All the tests around it.
    when: Condition = ALWAYS
    #: The running loops that must end first, the outermost first. None for one of unknown length.
    loops: tuple[Gauge | None, ...] = ()
    has_gradients: bool = True
    #: The line that its function is at, if that is running.
    line: int | None = None
    depth: int = 0
    #: How many times it is read, once for each round of the short loops around it.
    copies: int = 1

    def value_of(self, node: ast.AST | None) -> Any:
        return self.values.of(node, self.scope)

    def holds_the_line(self, node: ast.stmt) -> bool:
        return self.line is not None and node.lineno <= self.line <= (node.end_lineno or 0)

    def where(self, test: ast.expr, holds: bool) -> "Place":
        condition = truth_of(self.value_of(test))
        return self._replace(when=self.when & (condition if holds else ~condition))


class Spot(NamedTuple):
    """A statement or an expression that a later step may run."""

    node: ast.stmt | ast.expr
    place: Place

    @property
    def source(self) -> str:
        return frames.source_name(self.place.codes[0].co_filename, self.node.lineno)


def spots_ahead(objects: Sequence[object], step: int) -> list[Spot]:
    """Return what the loop may still run, also in the hooks of ``objects``.

    A first reading only finds the names that it assigns. A test of any other name is settled.
    """
    changing: dict[str, type[Count]] = {}
    for spot in _spots(objects, Values(step)):
        for name, kind in _assigned(spot):
            changing[name] = kind if changing.get(name, kind) is kind else Count
    return [each for each in _spots(objects, Values(step, changing)) if not each.place.when.is_dead]


def _assigned(spot: Spot) -> Iterator[tuple[str, type[Count]]]:
    kind: type[Count]
    match node := spot.node:
        case ast.For(target):
            is_outermost = spot.place.holds_the_line(node) and not spot.place.depth
            targets, kind = [target], Rising if is_outermost else Restarting
        case ast.AugAssign(target, op):
            targets, kind = [target], Rising if isinstance(op, ast.Add) else Count
        case ast.AnnAssign(target) | ast.NamedExpr(target):
            targets, kind = [target], Count
        case ast.Assign(targets):
            kind = Count
        case _:
            return
    for part in (each for target in targets for each in ast.walk(target)):
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Store):
            yield part.id if isinstance(part, ast.Name) else part.attr, kind


def _spots(objects: Iterable[object], values: Values) -> list[Spot]:
    spots = list(itertools.islice(_running(values), _MAX_NODES))
    spots += _hooked(hooks_of(objects, ()), spots, values)
    # A method that is called on an unknown object, such as ``super()``, is sought by its name.
    calls = ((each.node.func, each.place) for each in spots if isinstance(each.node, ast.Call))
    names = {
        f.attr for f, at in calls if isinstance(f, ast.Attribute) and at.value_of(f) is UNKNOWN
    }
    return spots + _hooked(hooks_of(objects, names), spots, values)


def _hooked(calls: Iterable[Call], before: Sequence[Spot], values: Values) -> list[Spot]:
    """Return the spots of the methods that have not been read yet."""
    read, spots = {each.place.codes[0] for each in before}, list[Spot]()
    loaders = cache(lambda: [_end_of(id(e), batches_left(e)) for e in living(LoaderIterator)])
    for call in (each for each in calls if each.code not in read):
        when = Condition(
            None, tuple(filter(None, loaders() if "epoch" in call.code.co_name else ()))
        )
        place = Place(values, call.scope, (call.code,), when, (), call.has_gradients, depth=1)
        spots += itertools.islice(_block(call.body, place), _MAX_NODES - len(spots))
    return spots


def _end_of(loop: object, rounds_left: int | None) -> Gauge | None:
    return None if rounds_left is None else Gauge(loop, -rounds_left, 0, is_periodic=True)


def _running(values: Values) -> Iterator[Spot]:
    own = [each for each in frames.outwards() if frames.is_own_file(frames.file_of(each))][::-1]
    ends = [
        [_end_of((frame.f_code, number), left) for number, left in enumerate(rounds_left_in(frame))]
        for frame in own
    ]
    codes = tuple(each.f_code for each in own)
    for number, frame in enumerate(own):
        variables, given = dict(frames.variables_of(frame)), values.arguments.get(frame.f_code, {})
        flags = [
            n
            for n in frame.f_code.co_varnames[: frame.f_code.co_argcount]
            if type(variables.get(n)) is bool
        ]
        scope = ChainMap({n: given[n] for n in flags if n in given}, variables, frame.f_globals)
        loops, is_in_a_loop = tuple(itertools.chain(*ends[number:])), any(ends[:number])
        place = Place(values, scope, (frame.f_code, *codes), loops=loops, line=frame.f_lineno)
        body = body_of(frame.f_code) or ()
        if is_in_a_loop:
            yield from _block(body, place._replace(depth=1))
        else:
            yield from _block(_outermost_loop(body, place), place)


def _outermost_loop(body: Sequence[ast.stmt], place: Place) -> list[ast.stmt]:
    around = (each for node in body if place.holds_the_line(node) for each in ast.walk(node))
    loops = (each for each in around if isinstance(each, ast.For | ast.While))
    return list(itertools.islice(filter(place.holds_the_line, loops), 1))


def _block(block: Sequence[ast.stmt], place: Place) -> Iterator[Spot]:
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
            yield from _block(node.body, place._replace(loops=place.loops[1:], depth=1))
        case ast.For(target, items, body):
            yield from _visit(items, place)
            for each in _rounds(target, items, place):
                yield from _block(body, each)
        case ast.ListComp(body, [ast.comprehension(target, items)]):
            yield from _visit(items, place)
            for each in _rounds(target, items, place):
                yield from _visit(body, each)
        case ast.If(test, body, orelse) | ast.While(test, body, orelse):
            yield from _visit(test, place)
            for block, holds in ((body, True), (orelse, False)):
                is_taken = any(map(place.holds_the_line, block))
                yield from _block(block, place if is_taken else place.where(test, holds))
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
        case ast.match_case(_, guard, body):
            place = place.where(guard, True) if guard else place
            yield from _block(body, place._replace(when=place.when & UNSURE))
        case ast.ExceptHandler(kind, _, body):
            # Of all exceptions, only the end of the data is sure to come.
            is_due = getattr(kind, "id", None) == "StopIteration"
            yield from _block(body if is_due else (), place._replace(when=place.when & UNSURE))
        case _:
            yield from _parts(node, place)
            yield from _effects(node, place)


def turns_gradients_off(node: ast.With) -> bool:
    return any(re.search("no_grad|inference_mode", ast.unparse(each)) for each in node.items)


def _parts(node: ast.AST, place: Place) -> Iterator[Spot]:
    for _, field in ast.iter_fields(node):
        parts = [e for e in (field if type(field) is list else [field]) if isinstance(e, ast.AST)]
        if parts and isinstance(parts[0], ast.stmt):
            yield from _block(parts, place)  # type: ignore[arg-type]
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
                yield from _block(call.body, inside)


def _rounds(target: ast.expr, items: ast.expr, place: Place) -> Iterator[Place]:
    """Yield the place of each round of a loop over a few known items, or else one for all."""
    known = place.value_of(items)
    known = members.entries(known, "keys", MAX_ENTRIES) or known
    is_known = type(known) in (list, tuple) and 0 < len(known) * place.copies <= MAX_ENTRIES
    for value in known if is_known else [UNKNOWN]:
        names = dict(_unpacked(target, value))
        changing = {k: kind for k, kind in place.values.changing.items() if k not in names}
        yield place._replace(
            values=dataclasses.replace(place.values, changing=changing),
            scope=ChainMap(names, place.scope),
            copies=place.copies * (len(known) if is_known else 1),
            when=place.when if is_known else place.when & UNSURE,
        )


def _unpacked(target: ast.expr, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    for number, part in enumerate(target.elts) if isinstance(target, ast.Tuple) else ():
        yield from _unpacked(part, members.item(value, number))
