"""Finds what holds a pile of tensors, such as a list in one of the script's variables."""

import functools
import gc
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from queue import Queue
from typing import Any, NamedTuple

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import is_plain, local_part, storage_number
from meshtrace.capture.hand_updates import living
from meshtrace.capture.variables import Variable, attributes, under_their_classes, variables
from meshtrace.loop_checks.ahead.sources import running_frames

#: The class of a function under ``lru_cache`` or ``cache``.
CachedFunction: Any = type(functools.cache(id))
#: How many items at each end of a list are looked into, how many parts of each, and how deep.
_ENDS, _MAX_PARTS, _DEPTH = 3, 64, 2
#: The attribute in which a package's container, such as a cache, keeps its bound.
_BOUND = re.compile(r"(.*_)?(max_?(size|len)|capacity)")


class Holder(NamedTuple):
    #: Its name is empty if no variable leads to it.
    variable: Variable
    #: The storages of the tensors in its first and its last items.
    storages: Collection[int]
    #: How many items with tensors it has, and how many it has room for, if that is fixed.
    size: int
    room: int | None = None


def named_holders(objects: Iterable[object]) -> Iterator[Holder]:
    """Yield those that a variable leads to, or one of ``objects``, and the caches of functions."""
    more = under_their_classes(objects)
    more += (Variable(getattr(each, "__name__", ""), each) for each in living(CachedFunction))
    named = (
        each
        for each in variables(more, running_frames())
        if not issubclass(type(each.value), tuple)
    )
    return filter(None, map(_as_a_holder, named))


def unnamed_holder(storages: Collection[int]) -> Holder | None:
    """Return the largest container of these storages, such as a closure's, or an unfinished one."""
    tensors = [t for t in living(torch.Tensor) if any(n in storages for n in _storages_in(t))]
    level: tuple[object, ...] = tuple(tensors[:: len(tensors) // _ENDS + 1])
    around: list[object] = []
    del tensors
    for _ in range(_DEPTH + 1):
        level = tuple(e for e in gc.get_referrers(*level) if e is not level and e is not around)
        around += (level := level[:_MAX_PARTS])
    holders = filter(None, (_as_a_holder(Variable("", each)) for each in around))
    own = (each for each in holders if any(number in storages for number in each.storages))
    return max(own, key=lambda each: each.size, default=None)


def _as_a_holder(variable: Variable) -> Holder | None:
    value = variable.value
    if issubclass(type(value), torch.Tensor):
        storages = set(_storages_in(value))
        return Holder(variable, storages, value.numel()) if storages else None
    items = _items_of(value)
    ends = [*itertools.islice(items, _ENDS), *itertools.islice(reversed(items), _ENDS)]
    if not (storages := {each for item in ends for each in _storages_in(item)}):
        return None
    if type(value) is CachedFunction:
        return Holder(variable, storages, value.cache_info().currsize, value.cache_info().maxsize)
    kinds = {type(item) for item in ends if any(_storages_in(item))}
    return Holder(
        variable, storages, sum(type(each) in kinds for each in items), _room_in(variable)
    )


def _items_of(value: Any) -> Any:
    """Return a container's items, past any methods of the user's. Anything else has none."""
    kind = type(value)
    if kind is CachedFunction:
        parts = (each for each in gc.get_referents(value) if each is not vars(value))
        items = (
            each for part in parts for each in (part.items() if type(part) is dict else [part])
        )
        return [each for each in items if any(_storages_in(each))]
    if issubclass(kind, Queue):
        return list(vars(value).get("queue", ()))
    if issubclass(kind, tuple):  # One that is being built has gaps, on which Python would crash.
        return gc.get_referents(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if kind in (list, deque):
        return value
    return next(
        (list(base.__iter__(value)) for base in (list, deque) if issubclass(kind, base)), ()
    )


def _room_in(variable: Variable) -> int | None:
    value, kind = variable.value, type(variable.value)
    if kind is list and not any(_storages_in(value[-1])):
        return len(value)
    if issubclass(kind, deque) and value.maxlen:
        return value.maxlen
    if issubclass(kind, Queue):
        return max(value.maxsize, 0) or None
    # The user's own class may not keep to its bound, so its code is read instead.
    owners = (each for each in variable.owners[-1:] if not frames.is_own_class(type(each)))
    bounds = (n for e in owners for name, n in attributes(e).items() if _BOUND.fullmatch(name))
    return next((each for each in bounds if type(each) is int and each > 0), None)


def _storages_in(item: Any, depth: int = _DEPTH) -> Iterator[int]:
    kind = type(item)
    if issubclass(kind, torch.Tensor):
        local = local_part(item)
        if is_plain(local) and local.layout is torch.strided and not local.is_nested:
            yield storage_number(local.untyped_storage())
    elif depth:
        is_a_container = kind is list or issubclass(kind, tuple | dict)
        parts = _items_of(item) if is_a_container else attributes(item).values()
        for part in itertools.islice(parts, _MAX_PARTS):
            yield from _storages_in(part, depth - 1)
