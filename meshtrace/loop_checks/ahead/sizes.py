"""How long the later rounds of a loop over a few stages are, compared with the running one.

A stage holds the number that sets its length, such as ``steps`` or a loader's ``len``. That number
is recognized by its value, so it does not matter by what way it reaches the loop inside.
"""

import ast
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from meshtrace.capture.variables import attributes
from meshtrace.loop_checks.ahead.stops import RunningLoop
from meshtrace.loop_checks.ahead.walk import unpacked
from meshtrace.tracing.later.iterators import OVER_A_RANGE, copy_of, parts_of

#: A loop with more items than this goes over epochs or files, which are taken to be alike.
_MAX_STAGES = 8
#: How deep in a stage a number is sought, and in how large a list or dict.
_MAX_DEPTH, _MAX_ENTRIES = 4, 256

#: The integers that a stage holds, by the way to each.
Numbers = Mapping[Hashable, int]


def later_items(loop: RunningLoop, rest: object) -> list[Numbers]:
    """Return the numbers of the running stage and of each later one, if the loop has stages."""
    if loop.target is None or any(type(each) is OVER_A_RANGE for each in parts_of(rest)):
        return []
    items = list(itertools.islice(copy_of(rest) or (), _MAX_STAGES))
    if not 0 < len(items) < _MAX_STAGES:
        return []
    names = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
    stages = [{name: loop.scope.get(name) for name in names}]
    stages += (dict(unpacked(loop.target, each)) for each in items)
    return [dict(_numbers_in(each, ())) for each in stages]


def sizes_ahead(stages: Sequence[Numbers], bounds: Sequence[Sequence[float]]) -> list[float] | None:
    """Return each later stage's length as a multiple of the running one's, or None if not known.

    ``bounds`` has, for each loop inside, the numbers that may have set its length.
    """
    now, *later = stages
    sizes, is_known = [1.0] * len(later), False
    for own in bounds:
        ways = [way for way, n in now.items() if n > 0 and any(_is_near(n, e) for e in own)]
        ratios = {tuple(each.get(way, 0) / now[way] for each in later) for way in ways}
        if len(ratios) > 1 or any(way not in each for way in ways for each in later):
            return None
        if ratios:
            sizes, is_known = [a * b for a, b in zip(sizes, ratios.pop(), strict=True)], True
            now = {way: number for way, number in now.items() if way not in ways}
    return sizes if is_known else None


def _is_near(number: int, bound: float) -> bool:
    return abs(number - bound) <= min(bound / 50, 8)


def _numbers_in(value: Any, way: tuple[object, ...]) -> Iterator[tuple[Hashable, int]]:
    kind = type(value)
    if kind is int:
        yield way, value
    elif issubclass(kind, DataLoader):
        with suppress(Exception):  # A stream may have no length.
            yield way, len(value)
    elif len(way) < _MAX_DEPTH:
        parts: Iterable[tuple[object, object]] = attributes(value).items()
        if issubclass(kind, list | tuple):
            yield way, len(value)
            parts = enumerate(value)
        elif issubclass(kind, dict):
            parts = dict.items(value)
        for key, each in itertools.islice(parts, _MAX_ENTRIES):
            yield from _numbers_in(each, (*way, key))
