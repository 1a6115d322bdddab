"""Looks into a loop's iterator without taking anything from it, and makes it jump ahead."""

import copy
import ctypes
import gc
import operator
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count, islice
from types import GeneratorType
from typing import Any

from meshtrace._torch import frames
from meshtrace._torch.loaders import LoaderIterator, batches_left

OVER_A_RANGE = type(iter(range(0)))
_WITH_A_LENGTH: tuple[type, ...] = (OVER_A_RANGE, type(iter([])), type(iter(())))
_OVER_A_DICT = tuple(map(type, map(iter, ({}, {}.values(), {}.items(), OrderedDict()))))
#: These packages' generators pass on the items of one other iterator.
_PASSING_ON = ("tqdm", "accelerate")
#: Counting this far takes a second.
_MAX_COUNTED = 10**8


def items_left(rest: Any) -> int | None:
    if type(rest) in _WITH_A_LENGTH:
        return operator.length_hint(rest)
    if issubclass(type(rest), LoaderIterator):
        return batches_left(rest)
    if type(rest) is zip:
        each_left = (n for n in map(items_left, rest.__reduce__()[1]) if n is not None)
        return min(each_left, default=None)
    if type(rest) is islice:
        with warnings.catch_warnings(action="ignore"):  # Only Python 3.14 drops this method.
            state: Any = rest.__reduce__()
        _, (_, *bounds), *taken = state
        return bounds[1] - taken[0] if bounds[1:] and bounds[1] and bounds[2] == 1 else None
    if type(rest) is enumerate or _passes_on(rest):
        return next((n for n in map(items_left, gc.get_referents(rest)) if n is not None), None)
    return None


def copy_of(rest: Any) -> Iterator[Any] | None:
    """Return an iterator with the same items to come, if these exist already."""
    if type(rest) in (*_WITH_A_LENGTH, *_OVER_A_DICT):
        return copy.copy(rest)
    if type(rest) in (enumerate, zip):
        parts = [each if type(each) is int else copy_of(each) for each in rest.__reduce__()[1]]
        return None if None in parts else type(rest)(*parts)
    inner = gc.get_referents(rest) if _passes_on(rest) else ()
    return next(filter(None, map(copy_of, inner)), None)


def parts_of(rest: Any) -> Iterator[Any]:
    """Yield an iterator, and those whose items it passes on."""
    yield rest
    if type(rest) in (enumerate, islice, zip) or _passes_on(rest):
        inner = rest.__reduce__()[1] if type(rest) is zip else gc.get_referents(rest)
        for each in inner:
            if issubclass(type(each), Iterator):
                yield from parts_of(each)


def count_on(counter: "enumerate[Any]", skipped: int) -> None:
    """Raise the count of an ``enumerate`` by the items that were taken from under it."""
    number = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if number.value == counter.__reduce__()[1][1]:
        number.value += skipped


def jump(rest: Iterator[Any], items: int) -> int:
    """Move on each count and each list in an iterator. Return ``items``, or 0 if it has none."""
    moved = False
    for part in {id(each): each for each in parts_of(rest)}.values():
        if type(part) is enumerate:
            count_on(part, items)
        elif type(part) is count and items <= _MAX_COUNTED:
            next(islice(part, items, items), None)
        elif type(part) in _WITH_A_LENGTH and (left := operator.length_hint(part)):
            part.__setstate__((part.__reduce__()[2] or 0) + min(items, left - 1))
        else:
            continue
        moved = True
    return items * moved


def _passes_on(rest: object) -> bool:
    package = frames.package_of(rest.gi_code.co_filename) if type(rest) is GeneratorType else None
    return package is not None and package in _PASSING_ON
