"""Goes through the code that the running loops repeat, and through the functions that it calls."""

import ast
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead.values import (
    Call,
    Gauge,
    Scope,
    bound,
    call_of,
    gauges_in,
    value_of,
)
from meshtrace.tracing.following.syntax import body_of
from meshtrace.tracing.later.leaving import rounds_left_in

#: How many calls deep the code is read, and how many of its nodes in all.
_MAX_DEPTH, _MAX_NODES = 6, 50_000
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Spot(NamedTuple):
    """A statement or an expression that a later step may run."""

    node: ast.stmt | ast.expr
    scope: Scope
    code: CodeType
    #: What must turn for it to run: the tests around it, and the running loop that must end first.
    gauges: Sequence[Gauge]
    #: Whether it is in a function that is running, whose variables are all known.
    is_running: bool

    @property
    def source(self) -> str:
        return frames.source_name(self.code.co_filename, self.node.lineno)


class _Place(NamedTuple):
    scope: Scope
    #: The function, and those that have called it or are running.
    codes: tuple[CodeType, ...]
    gauges: tuple[Gauge, ...] = ()
    #: In a running function: its line, and a gauge for each running loop that is further in.
    line: int | None = None
    loops: tuple[Gauge, ...] = ()
    depth: int = 0

    def holds_the_line(self, node: ast.stmt) -> bool:
        return self.line is not None and node.lineno <= self.line <= (node.end_lineno or 0)

    def behind(self, test: ast.expr) -> "_Place":
        return self._replace(gauges=(*self.gauges, *gauges_in(value_of(test, self.scope))))


def spots_ahead(objects: Iterable[object]) -> Iterator[Spot]:
    """Yield what the running loops may run. A library may also call the hooks of ``objects``."""
    hooks = (call for each in objects for call in _hooks_of(each))
    called = (
        spot for call in hooks for spot in _block(call.body, _Place(call.scope, (call.code,)))
    )
    return itertools.islice(itertools.chain(_running(), called), _MAX_NODES)


def _hooks_of(value: object) -> Iterator[Call]:
    """Yield the user's methods that override a library's, such as ``on_train_epoch_end``."""
    kinds = type(value).__mro__
    own = [(name, each) for kind in kinds for name, each in vars(kind).items()]
    calls = [(name, type(f) is FunctionType and bound(MethodType(f, value))) for name, f in own]
    others = {name for name, call in calls if not call and not name.startswith("__")}
    return (call for name, call in calls if call and name in others)


def _running() -> Iterator[Spot]:
    own = [each for each in frames.outwards() if frames.is_own_file(frames.file_of(each))][::-1]
    running = [(each, rounds_left_in(each)) for each in own]
    loops = tuple(
        Gauge((frame.f_code, number), "", None if left is None else -left, 0)
        for frame, lefts in running
        for number, left in enumerate(lefts)
    )
    codes, is_repeated = tuple(each.f_code for each in own), False
    for frame, lefts in running:
        scope = ChainMap({}, dict(frames.variables_of(frame)), frame.f_globals)
        place = _Place(scope, (frame.f_code, *codes), (), frame.f_lineno, loops)
        body = body_of(frame.f_code) or ()
        yield from _block(body if is_repeated else _outermost_loop(body, place), place)
        is_repeated, loops = is_repeated or bool(lefts), loops[len(lefts) :]


def _outermost_loop(body: Sequence[ast.stmt], place: _Place) -> list[ast.stmt]:
    around = (each for node in body if place.holds_the_line(node) for each in ast.walk(node))
    loops = (each for each in around if isinstance(each, ast.For | ast.While))
    return list(itertools.islice(filter(place.holds_the_line, loops), 1))


def _block(block: Sequence[ast.stmt], place: _Place) -> Iterator[Spot]:
    for node in block:
        yield from _visit(node, place)
        is_an_exit = isinstance(node, ast.If) and (
            isinstance(node.body[-1], ast.Continue)
            or (isinstance(node.body[-1], ast.Return) and place.line is None)
        )
        place = place.behind(node.test) if is_an_exit else place  # type: ignore[attr-defined]


def _visit(node: ast.AST, place: _Place) -> Iterator[Spot]:
    if isinstance(node, _DEFINITIONS):
        return
    if isinstance(node, ast.stmt | ast.expr):
        gauges = (*place.gauges, *place.loops[:1])
        yield Spot(node, place.scope, place.codes[0], gauges, place.line is not None)
    match node:
        case ast.For() | ast.While() if place.holds_the_line(node):
            yield from _block(node.body, place._replace(loops=place.loops[1:]))
        case ast.If(test, body, orelse) | ast.While(test, body, orelse):
            yield from _visit(test, place)
            for block in (body, orelse):
                is_taken = any(map(place.holds_the_line, block))
                yield from _block(block, place if is_taken else place.behind(test))
        case ast.IfExp(test, body, orelse):
            yield from _visit(test, place)
            yield from (
                spot for each in (body, orelse) for spot in _visit(each, place.behind(test))
            )
        case ast.BoolOp(_, parts):
            for part in parts:
                yield from _visit(part, place)
                place = place.behind(part)
        case _:
            yield from _parts(node, place)


def _parts(node: ast.AST, place: _Place) -> Iterator[Spot]:
    for _, field in ast.iter_fields(node):
        parts = [e for e in (field if type(field) is list else [field]) if isinstance(e, ast.AST)]
        if parts and isinstance(parts[0], ast.stmt):
            yield from _block(parts, place)  # type: ignore[arg-type]
        else:
            yield from (spot for part in parts for spot in _visit(part, place))
    match node:
        case ast.Assign([ast.Name(name)], source):
            value = value_of(source, place.scope)
            if name in place.codes[0].co_varnames if place.line is None else gauges_in(value):
                place.scope[name] = value
        case ast.Call() if (call := call_of(node, place.scope)) and call.code not in place.codes:
            codes, gauges = (call.code, *place.codes), (*place.gauges, *place.loops[:1])
            inside = _Place(call.scope, codes, gauges, depth=place.depth + 1)
            yield from _block(call.body if place.depth < _MAX_DEPTH else (), inside)
