"""The lines of the loop that add to a holder of tensors, or drop from it."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from queue import Queue
from typing import Any, Literal, NamedTuple

from torch import Tensor

from meshtrace.capture.variables import Variable
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.conditions import Gauge, Remainder, Restarting, Rising, is_number
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.memory.holders import CachedFunction
from meshtrace.tracing.following.syntax import position_of

_DROPPING = ("pop", "popleft", "popitem", "clear", "remove", "cache_clear")
_ADDING = ("append", "appendleft", "extend", "insert", "update", "put", "put_nowait")
_COLLECTING = ("list", "tuple", "sorted", "dict", "deque")
#: What a package's object does to all that it holds, as a metric does.
_EMPTYING = ("clear", "reset", "flush")
_JOINING = ("cat", "stack", "list", "tuple")
#: The last attribute in a variable's name.
_LAST_NAME = re.compile(r".*\.(\w+)")


class Change(NamedTuple):
    #: A line that "fills" adds under keys that will come again, as a cache does.
    kind: Literal["adds", "fills", "drops"]
    source: str
    #: Those after which it starts to drop, or stops adding.
    gauges: Sequence[Gauge] = ()


def changes_to(holder: Variable, spots: Sequence[Spot]) -> list[Change]:
    """Nothing counts as dropped if it is first handed to a list that keeps it for good."""
    readings = [_Reading(holder, spot) for spot in spots]
    for archive in (each for reading in readings for each in reading.archives()):
        own = (each for spot in spots for each in _Reading(archive, spot).changes())
        if not any(each.kind == "drops" or each.gauges for each in own):
            return []
    changes = [change for each in readings for change in each.changes()]
    return changes if changes or holder.name else _while_it_is_built(spots)


def _while_it_is_built(spots: Sequence[Spot]) -> list[Change]:
    """A list that a running statement is still building ends with the loops inside that statement.

    If the statement then adds it to another list, that is what counts.
    """
    building = [
        each
        for each in spots
        if isinstance(each.node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return)
        and each.place.holds_the_line(each.node)
        and each.place.loops
        and any(map(_collects, ast.walk(each.node)))
    ]
    if not building:
        return []
    node, place = spot = building[-1]
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend"), [given])) | ast.AugAssign(
            owner, ast.Add(), given
        ) if _collects(given) and type(archive := place.value_of(owner)) is list:
            return changes_to(Variable(ast.unparse(owner), archive), spots)
    return [Change("drops", spot.source, list(filter(None, place.loops[:1])))]


def _collects(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _name_of(node.func) in _COLLECTING
    return isinstance(node, ast.ListComp | ast.DictComp | ast.Starred)


class _Reading:
    """What one spot does to a holder."""

    def __init__(self, holder: Variable, spot: Spot) -> None:
        self._holder, self._spot, self._place = holder, spot, spot.place

    def archives(self) -> Iterator[Variable]:
        match self._spot.node:
            case ast.Call(ast.Attribute(owner, "append" | "extend"), [given]) | ast.AugAssign(
                owner, ast.Add(), given
            ):
                is_joined = isinstance(given, ast.Call) and _name_of(given.func) in _JOINING
                whole = given.args[0] if is_joined and given.args else given  # type: ignore[attr-defined]
                if self._is_holder(whole) and type(archive := self._place.value_of(owner)) is list:
                    yield Variable(ast.unparse(owner), archive)

    def changes(self) -> Iterator[Change]:
        match node := self._spot.node:
            case ast.Call(ast.Attribute(owner, method)) if self._is_holder(owner):
                takes = issubclass(type(self._holder.value), Queue) and method.startswith("get")
                yield from self._drops() if takes or method in _DROPPING else ()
                yield from self._adds() if method in _ADDING else ()
            case ast.Call(function, given, keywords) if self._is_cached(function):
                yield from self._cached([*given, *(each.value for each in keywords)])
            case ast.Call(ast.Attribute(owner, method)) if method in _EMPTYING:
                is_read = self._place.values.call_of(node, self._place.scope)
                yield from self._drops() if self._is_owner(owner) and not is_read else ()
            case ast.Call(ast.Attribute(owner, "update"), [], keywords) if self._is_owner(owner):
                values = self._place.value_of(owner)
                for keyword in keywords:
                    if members.item(values, keyword.arg) is self._holder.value:
                        yield from self._replaced(keyword.value)
            case ast.Call(function, [given, *_]) if self._is_holder(given):
                yield from self._drops() if _name_of(function) == "heappop" else ()
                yield from self._adds() if _name_of(function) == "heappush" else ()
            case ast.AugAssign(target) if self._is_holder(target):
                yield from self._adds()
            case ast.Delete(targets):
                for each in targets:
                    if self._is_holder(each.value if isinstance(each, ast.Subscript) else each):
                        yield from self._drops(list(self._slices(each)))
            case ast.Assign(targets, value):
                yield from (change for each in targets for change in self._assigned(each, value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from self._assigned(target, value)

    def _adds(self, *more: Gauge) -> Iterator[Change]:
        when = self._place.when
        stops = [each for each in when.gauges if when.holds is not False and not each.is_periodic]
        yield Change("adds", self._spot.source, (*stops, *more))

    def _drops(self, slices: Sequence[Gauge] = ()) -> Iterator[Change]:
        """A line that already runs in each step does not count, since the pile has still grown."""
        when, loops = self._place.when, self._place.loops
        if slices or loops or not when.holds:
            waits = () if when.holds else when.gauges
            yield Change("drops", self._spot.source, (*slices, *waits, *filter(None, loops[:1])))

    def _assigned(self, target: ast.expr, value: ast.expr) -> Iterator[Change]:
        place = self._place
        match target:
            case ast.Tuple(parts):
                values = value.elts if isinstance(value, ast.Tuple) else [value] * len(parts)
                for pair in zip(parts, values, strict=False):
                    yield from self._assigned(*pair)
            case ast.Starred(rest) if self._is_holder(rest):
                yield from self._drops()
            case ast.Subscript(owner, ast.Slice()) if self._is_holder(owner):
                yield from self._replaced(value)
            case ast.Subscript(owner, key) if self._is_holder(owner):
                yield from self._stored(key) if isinstance(self._holder.value, dict) else ()
            case ast.Name(name) if place.line is None and name in place.codes[0].co_varnames:
                return  # It is only another name for it.
            case _ if self._is_holder(target) or self._is_owner(target):
                yield from self._replaced(value)

    def _stored(self, key: ast.expr) -> Iterator[Change]:
        value = self._place.value_of(key)
        if type(value) is Remainder:
            yield from self._adds(value.gauge)
        elif type(value) is Restarting or (value is UNKNOWN and not isinstance(key, ast.JoinedStr)):
            yield Change("fills", self._spot.source)
        else:
            yield from self._adds()

    def _cached(self, arguments: Sequence[ast.expr]) -> Iterator[Change]:
        """A cache takes each tensor for a new key, whatever its values."""
        kinds = {each: type(self._place.value_of(each)) for each in arguments}
        new = [e for e, k in kinds.items() if k in (Rising, Remainder) or issubclass(k, Tensor)]
        yield from (change for each in new for change in self._stored(each))
        yield from () if new else [Change("fills", self._spot.source)]

    def _replaced(self, value: ast.expr) -> Iterator[Change]:
        place = self._place
        if isinstance(value, ast.Call) and (call := place.values.call_of(value, place.scope)):
            is_new = call.code not in place.codes
            inside = place._replace(scope=call.scope, codes=(call.code, *place.codes))
            ends = (each for line in call.body for each in ast.walk(line) if is_new)
            readings = (
                _Reading(self._holder, Spot(each, inside))._replaced(each.value)
                for each in ends
                if isinstance(each, ast.Return) and each.value
            )
            return itertools.chain.from_iterable(readings)
        parts = list(ast.walk(value))
        is_kept = any(self._is_holder(each) or self._is_owner(each) for each in parts)
        slices = [gauge for each in parts for gauge in self._slices(each)] if is_kept else []
        if slices or not is_kept or any(isinstance(each, ast.comprehension) for each in parts):
            return self._drops(slices)
        return self._adds()

    def _is_holder(self, node: ast.AST) -> bool:
        """In a hook, the name of an attribute of an unknown argument is enough."""
        if isinstance(node, ast.Attribute) and self._place.value_of(node.value) is UNKNOWN:
            name = _LAST_NAME.fullmatch(self._holder.name)
            return name is not None and name[1] == node.attr
        return self._place.value_of(node) is self._holder.value

    def _is_cached(self, function: ast.expr) -> bool:
        return type(self._holder.value) is CachedFunction and self._is_holder(function)

    def _is_owner(self, node: ast.AST) -> bool:
        value = self._place.value_of(node)
        return any(value is each for each in self._holder.owners)

    def _slices(self, node: ast.AST) -> Iterator[Gauge]:
        """Yield the holder's size against the bound of a slice, as in ``bank[-4096:]``."""
        if not (
            isinstance(node, ast.Subscript) and any(map(self._is_holder, ast.walk(node.value)))
        ):
            return
        sizes: Any = members.attribute(self._holder.value, "shape")
        sizes = (members.length(self._holder.value),) if sizes is UNKNOWN else sizes
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        for size, key in zip(sizes, keys, strict=False):
            if isinstance(key, ast.Slice) and (end := key.lower or key.upper):
                bound = self._place.value_of(end)
                yield Gauge(position_of(node), size, abs(bound) if is_number(bound) else None)


def _name_of(function: ast.expr) -> str:
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")
