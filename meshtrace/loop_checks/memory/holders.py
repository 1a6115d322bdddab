"""Finds the script's lists and the like that hold a tensor, to say where a pile is kept."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import is_plain, local_part, storage_number

#: How deep it looks into objects, and into how many members of each.
_DEPTH, _MEMBERS = 3, 256
_SEQUENCES = (list, deque)


class Holder(NamedTuple):
    name: str
    #: How many more items it takes before it drops old ones, and how many it has.
    room: int | None
    items: int


def holders() -> Iterator[tuple[int, Holder]]:
    """Yield each holder with the storage of a tensor in its newest item."""
    own = [each for each in frames.outwards() if frames.is_own_file(frames.file_of(each))]
    variables = (each for frame in own for each in (frames.variables_of(frame), frame.f_globals))
    found = [item for each in variables for item in each.items() if not item[0].startswith("__")]
    seen = set[int]()
    for _ in range(_DEPTH):
        level, found = found, []
        for name, value in level:
            if type(value) in _SEQUENCES and len(value) > 1:
                limit = getattr(value, "maxlen", None)
                holder = Holder(name, limit and limit - len(value), len(value))
                yield from ((each, holder) for each in _storages_in(value[-1]))
            elif id(value) not in seen and len(members := _members(value)) <= _MEMBERS:
                seen.add(id(value))
                is_dict = members is value
                found += (
                    (f"{name}[{key!r}]" if is_dict else f"{name}.{key}", each)
                    for key, each in members.items()
                    if type(key) is str
                )


def _members(value: object) -> dict[object, object]:
    if issubclass(type(value), dict):
        return value  # type: ignore[return-value]
    module = sys.modules.get(type(value).__module__)
    is_own = frames.is_own_file(getattr(module, "__file__", None) or os.__file__)
    return getattr(value, "__dict__", {}) if is_own else {}


def _storages_in(item: object) -> Iterator[int]:
    parts = item.values() if type(item) is dict else item if type(item) in (tuple, list) else [item]
    for each in parts:  # type: ignore[attr-defined]
        if issubclass(type(each), torch.Tensor):
            local = local_part(each)
            if is_plain(local) and local.layout is torch.strided:
                yield storage_number(local.untyped_storage())
