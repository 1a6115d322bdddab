"""Goes through the code that the running loops repeat, and through the functions that it calls."""

import ast
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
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
    Restarting,
    Rising,
    truth_of,
)
from meshtrace.loop_checks.ahead.hooks import hooks_of
from meshtrace.loop_checks.ahead.members import UNKNOWN, Scope
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES, Values
from meshtrace.tracing.following.syntax import body_of
from meshtrace.tracing.later.leaving import rounds_left_in

#: How many calls deep the code is read, and how many of its nodes in all.
_MAX_DEPTH, _MAX_NODES = 6, 50_000
_LEFT_OUT = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.ExceptHandler)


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


def _spots(objects: Iterable[object], values: Values) -> Iterator[Spot]:
    return itertools.islice(itertools.chain(_running(values), _hooked(objects, values)), _MAX_NODES)


def _hooked(objects: Iterable[object], values: Values) -> Iterator[Spot]:
    for call in hooks_of(objects):
        is_of_an_epoch = "epoch" in call.code.co_name
        ends = (
            [_end_of(id(e), batches_left(e)) for e in living(LoaderIterator)]
            if is_of_an_epoch
            else []
        )
        when = Condition(None, tuple(filter(None, ends)))
        place = Place(values, call.scope, (call.code,), when, (), call.has_gradients, depth=1)
        yield from _block(call.body, place)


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
        scope = ChainMap({}, dict(frames.variables_of(frame)), frame.f_globals)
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
    if isinstance(node, _LEFT_OUT):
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
        case ast.With([ast.withitem(ast.Call(ast.Attribute(_, "no_grad" | "inference_mode"))), *_]):
            yield from _block(node.body, place._replace(has_gradients=False))
        case _:
            yield from _parts(node, place)
            yield from _effects(node, place)


def _parts(node: ast.AST, place: Place) -> Iterator[Spot]:
    for _, field in ast.iter_fields(node):
        parts = [e for e in (field if type(field) is list else [field]) if isinstance(e, ast.AST)]
        if parts and isinstance(parts[0], ast.stmt):
            yield from _block(parts, place)  # type: ignore[arg-type]
        else:
            yield from (spot for part in parts for spot in _visit(part, place))


def _effects(node: ast.AST, place: Place) -> Iterator[Spot]:
    """Follow a call, and note an assignment. A running function's values are known, but not why."""
    match node:
        case ast.Assign([ast.Name(name)], source):
            value = place.value_of(source)
            is_unset = place.line is None and place.scope.get(name) is UNKNOWN
            if is_unset or type(value) is Condition:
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
            yield from _block(() if call.code in place.codes else call.body, inside)


def _rounds(target: ast.expr, items: ast.expr, place: Place) -> Iterator[Place]:
    """Yield the place of each round of a loop over a few known items, or else one for all."""
    known = place.value_of(items)
    known = members.entries(known, "keys", MAX_ENTRIES) or known
    is_known = type(known) in (list, tuple) and 0 < len(known) <= MAX_ENTRIES
    for value in known if is_known else [UNKNOWN]:
        names = dict(_unpacked(target, value))
        changing = {k: kind for k, kind in place.values.changing.items() if k not in names}
        yield place._replace(
            values=Values(place.values.step, changing),
            scope=ChainMap(names, place.scope),
            when=place.when if is_known else place.when & UNSURE,
        )


def _unpacked(target: ast.expr, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    for number, part in enumerate(target.elts) if isinstance(target, ast.Tuple) else ():
        yield from _unpacked(part, members.item(value, number))
