"""Finds the code that later steps may run: that of the running loops, and of hooks."""

import ast
import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache

from meshtrace._torch import frames
from meshtrace._torch.loaders import LoaderIterator, batches_left
from meshtrace.capture.hand_updates import living
from meshtrace.loop_checks.ahead.conditions import (
    Condition,
    Count,
    Gauge,
    Restarting,
    Rising,
)
from meshtrace.loop_checks.ahead.guarded import name_of, statements_in, targets_of
from meshtrace.loop_checks.ahead.hooks import hooks_of
from meshtrace.loop_checks.ahead.members import UNKNOWN, Call
from meshtrace.loop_checks.ahead.sources import running_frames
from meshtrace.loop_checks.ahead.values import Values
from meshtrace.loop_checks.ahead.walk import Place, Spot, spots_in
from meshtrace.tracing.following.syntax import body_of
from meshtrace.tracing.later.iterators import items_left
from meshtrace.tracing.later.leaving import iterators_in

MAX_SPOTS = 50_000


def spots_ahead(objects: Sequence[object], step: int) -> list[Spot]:
    """Return what the loop may still run, also in the hooks of ``objects``."""
    return [each for each in all_spots(objects, step) if not each.place.when.is_dead]


def all_spots(objects: Sequence[object], step: int) -> list[Spot]:
    """Return the loop's code, including what only other ranks run, or none.

    A first reading only finds the names that it assigns. A test of any other name is settled.
    """
    changing: dict[str, type[int]] = {}
    for spot in _spots(objects, Values(step)):
        for name, kind in _assigned(spot):
            changing[name] = kind if changing.get(name, kind) is kind else Count
    return _spots(objects, Values(step, changing))


def spots_after(ahead: Sequence[Spot], settled: Collection[str]) -> Iterator[Spot]:
    """Yield what comes after the running loops. The ``settled`` counts are taken not to change."""
    values = ahead[0].place.values if ahead else Values(0)
    fixed = dict.fromkeys([*settled, *map(repr, settled)], int)
    values = dataclasses.replace(values, changing={**values.changing, **fixed})
    for frame in running_frames():
        scope = ChainMap(dict(frames.variables_of(frame)), frame.f_globals)
        place = Place(values, scope, (frame.f_code,), line=(line := frame.f_lineno))
        for node, _, loops in statements_in(body_of(frame.f_code) or ()):
            if node.lineno > line and not loops:
                line = node.end_lineno or line
                yield from itertools.islice(spots_in([node], place), MAX_SPOTS)


def _assigned(spot: Spot) -> Iterator[tuple[str, type[Count]]]:
    kind: type[Count] = Count
    match node := spot.node:
        case ast.For():
            is_outermost = spot.place.holds_the_line(node) and not spot.place.depth
            kind = Rising if is_outermost else Restarting
        case ast.AugAssign(_, ast.Add()):
            kind = Rising
        case ast.Assign([ast.Attribute(_, "epoch")], ast.Name("epoch")):
            return  # This copy is the same kind of count.
    for target in targets_of(node):
        if name := name_of(target):
            yield repr(name) if isinstance(target, ast.Subscript) else name, kind


def _spots(objects: Iterable[object], values: Values) -> list[Spot]:
    spots = list(itertools.islice(_running(values), MAX_SPOTS))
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
    loaders = cache(loaders_ends)
    for call in (each for each in calls if each.code not in read):
        ends = loaders() if "epoch" in call.code.co_name else ()
        when = Condition(None, tuple(filter(None, ends)))
        place = Place(values, call.scope, (call.code,), when, depth=1)
        place = place._replace(has_gradients=call.has_gradients)
        spots += itertools.islice(spots_in(call.body, place), MAX_SPOTS - len(spots))
    return spots


def loaders_ends() -> list[Gauge | None]:
    return [_end_of(id(each), batches_left(each)) for each in living(LoaderIterator)]


def _end_of(loop: object, rounds_left: int | None) -> Gauge | None:
    return None if rounds_left is None else Gauge(loop, -rounds_left, 0, is_periodic=True)


def _running(values: Values) -> Iterator[Spot]:
    own = running_frames()[::-1]
    ends = [
        [_end_of((frame.f_code, n), items_left(e)) for n, e in enumerate(iterators_in(frame))]
        for frame in own
    ]
    codes = tuple(each.f_code for each in own)
    for number, frame in enumerate(own):
        variables, given = dict(frames.variables_of(frame)), values.arguments.get(frame.f_code, {})
        parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        flags = [name for name in parameters if type(variables.get(name)) is bool]
        scope = ChainMap({n: given[n] for n in flags if n in given}, variables, frame.f_globals)
        loops, is_in_a_loop = tuple(itertools.chain(*ends[number:])), any(ends[:number])
        place = Place(values, scope, (frame.f_code, *codes), loops=loops, line=frame.f_lineno)
        body = body_of(frame.f_code) or ()
        if is_in_a_loop:
            yield from spots_in(body, place._replace(depth=1))
        else:
            yield from spots_in(running_loops(body, place)[:1], place)


def running_loops(body: Sequence[ast.stmt], place: Place) -> list[ast.For | ast.While]:
    """Return those of one function, the outermost first."""
    around = (each for node in body if place.holds_the_line(node) for each in ast.walk(node))
    loops = (each for each in around if isinstance(each, ast.For | ast.While))
    return list(filter(place.holds_the_line, loops))
