"""Finds the script's variables that hold a pile of tensors, such as a list."""

import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from meshtrace._torch.dispatch import is_plain, local_part, storage_number
from meshtrace.capture.variables import Variable, attributes, variables

_LISTS, _DICTS = (list, deque), (dict, OrderedDict, defaultdict)
#: How many items at each end of a list are looked into, and how many parts of each.
_ENDS, _MAX_PARTS = 3, 64


class Holder(NamedTuple):
    variable: Variable
    #: The storages of the tensors in its first and its last items.
    storages: Collection[int]
    #: How many items with tensors it has, and how many it has room for, if that is fixed.
    size: int
    room: int | None = None


def holders(objects: Iterable[object]) -> Iterator[Holder]:
    """Yield those that a variable leads to, or one of ``objects``."""
    for variable in variables(Variable(type(each).__name__, each) for each in objects):
        value = variable.value
        if issubclass(type(value), torch.Tensor):
            if storages := set(_storages_in(value)):
                yield Holder(variable, storages, value.numel())
        elif type(value) in (*_LISTS, *_DICTS):
            items = value.values() if type(value) in _DICTS else value
            ends = [*itertools.islice(items, _ENDS), *itertools.islice(reversed(items), _ENDS)]
            if storages := {each for item in ends for each in _storages_in(item)}:
                kinds = {type(item) for item in ends if any(_storages_in(item))}
                size = sum(type(each) in kinds for each in items)
                is_ready_made = type(value) is list and not any(_storages_in(value[-1]))
                room = len(value) if is_ready_made else getattr(value, "maxlen", None)
                yield Holder(variable, storages, size, room)


def _storages_in(item: Any, depth: int = 2) -> Iterator[int]:
    kind = type(item)
    if issubclass(kind, torch.Tensor):
        local = local_part(item)
        if is_plain(local) and local.layout is torch.strided and not local.is_nested:
            yield storage_number(local.untyped_storage())
    elif depth:
        members = item if issubclass(kind, dict) else attributes(item)
        parts = item if kind is list or issubclass(kind, tuple) else dict.values(members)
        for part in itertools.islice(parts, _MAX_PARTS):
            yield from _storages_in(part, depth - 1)
