"""The lines of the loop that add to a holder of tensors, or drop from it."""

import ast
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from queue import Queue
from types import CodeType
from typing import Any, Literal, NamedTuple

from meshtrace.capture.variables import Variable
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.aliases import name_of, parts_of
from meshtrace.loop_checks.ahead.conditions import SCALARS, Gauge, Remainder, is_number
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.memory.flags import stops_by_flags
from meshtrace.loop_checks.memory.holders import CachedFunction
from meshtrace.loop_checks.memory.keys import KeyKind, kind_of_key
from meshtrace.tracing.following.syntax import position_of

_DROPPING = ("pop", "popleft", "popitem", "clear", "remove", "cache_clear")
_ADDING = ("append", "appendleft", "extend", "insert", "update", "put", "put_nowait")
_COLLECTING = ("list", "tuple", "sorted", "dict", "deque")
#: What a package's object does to all that it holds, as a metric does.
_EMPTYING = ("clear", "reset", "flush")
_JOINING = ("cat", "concat", "stack", "vstack", "hstack", "list", "tuple")
#: The last attribute in a variable's name.
_LAST_NAME = re.compile(r".*\.(\w+)")


class Change(NamedTuple):
    #: A line that "stops" lies behind a test that may turn. One that "fills" adds to a cache,
    #: which may at some time have met all its keys.
    kind: Literal["adds", "stops", "fills", "drops"]
    source: str
    #: Those after which it starts to drop, or stops adding.
    gauges: Sequence[Gauge] = ()


def changes_to(holder: Variable, spots: Sequence[Spot]) -> list[Change]:
    """Nothing counts as dropped if it is first handed to a list that keeps it for good."""
    readings = [_Reading(holder, spot, spots) for spot in spots]
    givers = {each.giver for each in readings} - {None}
    for archive in (each for reading in readings for each in reading.archives(givers)):
        own = (each for spot in spots for each in _Reading(archive, spot, spots).changes())
        if not any(each.kind != "adds" or each.gauges for each in own):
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
        return name_of(node.func) in _COLLECTING
    return isinstance(node, ast.ListComp | ast.DictComp | ast.Starred)


class _Reading:
    """What one spot does to a holder."""

    def __init__(self, holder: Variable, spot: Spot, spots: Sequence[Spot]) -> None:
        self._holder, self._spot, self._place, self._spots = holder, spot, spot.place, spots

    @property
    def giver(self) -> CodeType | None:
        """The spot's function, if it returns the holder here."""
        node = self._spot.node
        is_given = isinstance(node, ast.Return) and node.value and self._is_holder(node.value)
        return self._place.codes[0] if is_given else None

    def archives(self, givers: Collection[CodeType | None]) -> Iterator[Variable]:
        match self._spot.node:
            case ast.Call(ast.Attribute(owner, "append" | "extend"), [given]) | ast.AugAssign(
                owner, ast.Add(), given
            ):
                pass
            case ast.Assign([ast.Subscript(owner, key)], given) if self._is_new_in(owner, key):
                pass
            case _:
                return
        if isinstance(given, ast.Call) and name_of(given.func) in _JOINING and given.args:
            given = given.args[0]
        place = self._place
        call = isinstance(given, ast.Call) and place.values.call_of(given, place.scope)
        is_whole = self._is_holder(given) or (call and call.code in givers)
        if is_whole and type(archive := place.value_of(owner)) in (list, dict):
            yield Variable(ast.unparse(owner), archive)

    def changes(self) -> Iterator[Change]:
        match node := self._spot.node:
            case ast.Call(ast.Attribute(owner, method)) if self._is_holder(owner):
                takes = issubclass(type(self._holder.value), Queue) and method.startswith("get")
                # With a default, it may not have found its key so far.
                may_start = method == "pop" and len(node.args) > 1
                yield from self._drops(may_start=may_start) if takes or method in _DROPPING else ()
                yield from self._adds() if method in _ADDING else ()
            case ast.Call(function, given, keywords) if self._is_cached(function):
                yield from self._cached([*given, *(each.value for each in keywords)])
            case ast.Call(ast.Attribute(owner, method)) if method in _EMPTYING:
                is_read = self._place.values.call_of(node, self._place.scope)
                yield from self._drops() if self._is_owner(owner) and not is_read else ()
            case ast.Call(ast.Attribute(owner, "pop"), [key, *_]) if self._is_owner(owner):
                taken = members.item(self._place.value_of(owner), self._place.value_of(key))
                is_own = taken is UNKNOWN or taken is self._holder.value
                yield from self._drops() if is_own else ()
            case ast.Call(ast.Attribute(owner, "update"), [], keywords) if self._is_owner(owner):
                values = self._place.value_of(owner)
                for keyword in keywords:
                    if members.item(values, keyword.arg) is self._holder.value:
                        yield from self._replaced(keyword.value)
            case ast.Call(function, [given, *_]) if self._is_holder(given):
                yield from self._drops() if name_of(function) == "heappop" else ()
                yield from self._adds() if name_of(function) == "heappush" else ()
            case ast.AugAssign(target) if self._is_holder(target):
                yield from self._adds()
            case ast.Delete(targets):
                for each in targets:
                    if self._is_holder(each) or (
                        isinstance(each, ast.Subscript) and self._is_holder(each.value)
                    ):
                        yield from self._drops(list(self._slices(each)))
            case ast.Assign(targets, value):
                yield from (change for each in targets for change in self._assigned(each, value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from self._assigned(target, value)

    def _adds(self, *more: Gauge, is_sure: bool = False) -> Iterator[Change]:
        when = self._place.when
        stops = [each for each in when.gauges if when.holds is not False and not each.is_periodic]
        may_stop = False
        for test in () if is_sure else self._place.tests:
            is_holder = _Reading(self._holder, test, self._spots)._is_holder
            by_flags = stops_by_flags(test, self._spots, is_holder)
            may_stop |= by_flags is not None or any(map(is_holder, ast.walk(test.node)))
            stops += by_flags or ()
        yield Change("stops" if may_stop else "adds", self._spot.source, (*stops, *more))

    def _drops(self, slices: Sequence[Gauge] = (), *, may_start: bool = False) -> Iterator[Change]:
        """A line that already runs in each step does not count, since the pile has still grown."""
        when, loops = self._place.when, self._place.loops
        if slices or loops or may_start or not when.holds:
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
        elif (kind := self._kind_of(key)) == "new":
            yield from self._adds(is_sure=True)
        elif type(value) not in SCALARS:
            yield self._fills(kind == "counted")

    def _fills(self, has_a_counted_key: bool) -> Change:
        """A bound on a count, or on the size, can be told from the source and not from the keys."""
        when = self._place.when
        stops = [each for each in when.gauges if when.holds is not False and not each.is_periodic]
        return Change("stops" if has_a_counted_key or stops else "fills", self._spot.source, stops)

    def _is_new_in(self, archive: ast.expr, key: ast.expr) -> bool:
        return (
            kind_of_key(key, self._place, self._place.value_of(archive), self._is_holder) == "new"
        )

    def _kind_of(self, key: ast.expr) -> KeyKind:
        return kind_of_key(key, self._place, self._holder.value, self._is_holder)

    def _cached(self, arguments: Sequence[ast.expr]) -> Iterator[Change]:
        kinds = {each: self._kind_of(each) for each in arguments}
        rings = [each for each in arguments if type(self._place.value_of(each)) is Remainder]
        new = [each for each in arguments if each in rings or kinds[each] == "new"]
        yield from (change for each in new for change in self._stored(each))
        yield from () if new else [self._fills("counted" in kinds.values())]

    def _replaced(self, value: ast.expr) -> Iterator[Change]:
        place = self._place
        if isinstance(value, ast.Call) and (call := place.values.call_of(value, place.scope)):
            is_new = call.code not in place.codes
            inside = place._replace(scope=call.scope, codes=(call.code, *place.codes))
            ends = (each for line in call.body for each in ast.walk(line) if is_new)
            readings = (
                _Reading(self._holder, Spot(each, inside), self._spots)._replaced(each.value)
                for each in ends
                if isinstance(each, ast.Return) and each.value
            )
            return itertools.chain.from_iterable(readings)
        parts = self._parts(value)
        is_kept = any(self._is_holder(each) or self._is_owner(each) for each in parts)
        slices = [gauge for each in parts for gauge in self._slices(each)] if is_kept else []
        rounds = [each for each in ast.walk(value) if isinstance(each, ast.comprehension)]
        if slices or rounds or not (is_kept and any(map(_joins, parts))):
            return self._drops(slices, may_start=any(each.ifs for each in rounds))
        return self._adds()

    def _is_holder(self, node: ast.AST) -> bool:
        """In a hook, the name of an attribute of an unknown argument is enough."""
        if isinstance(node, ast.Attribute) and self._place.value_of(node.value) is UNKNOWN:
            name = _LAST_NAME.fullmatch(self._holder.name)
            return name is not None and name[1] == node.attr
        return self._place.value_of(node) is self._holder.value

    def _is_within(self, node: ast.AST) -> bool:
        return any(map(self._is_holder, self._parts(node)))

    def _parts(self, node: ast.AST) -> list[ast.AST]:
        return list(parts_of(node, self._place.codes[0], self._is_holder))

    def _is_cached(self, function: ast.expr) -> bool:
        return type(self._holder.value) is CachedFunction and self._is_holder(function)

    def _is_owner(self, node: ast.AST) -> bool:
        value = self._place.value_of(node)
        return any(value is each for each in self._holder.owners)

    def _slices(self, node: ast.AST) -> Iterator[Gauge]:
        """Yield the holder's size against the bound of a slice, as in ``bank[-4096:]``."""
        match node:
            case ast.Call(ast.Attribute(whole, "narrow")) if self._is_within(whole):
                yield Gauge(position_of(node), 0, None)
        if not (isinstance(node, ast.Subscript) and self._is_within(node.value)):
            return
        sizes: Any = members.attribute(self._holder.value, "shape")
        sizes = (members.length(self._holder.value),) if sizes is UNKNOWN else sizes
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        for size, key in zip(sizes, keys, strict=False):
            if isinstance(key, ast.Slice) and (end := key.lower or key.upper):
                bound = self._place.value_of(end)
                yield Gauge(position_of(node), size, abs(bound) if is_number(bound) else None)


def _joins(node: ast.AST) -> bool:
    is_a_call = isinstance(node, ast.Call) and name_of(node.func) in _JOINING
    return is_a_call or isinstance(node, ast.Add | ast.Starred)
