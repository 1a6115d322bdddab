"""Finds the script's lists and the like that hold a tensor, to say where a pile is kept."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from meshtrace._torch.dispatch import is_plain, local_part, storage_number
from meshtrace.capture.variables import variables


class Holder(NamedTuple):
    name: str
    #: How many more items it takes before it drops old ones, and how many it has.
    room: int | None
    items: int


def holders() -> Iterator[tuple[int, Holder]]:
    """Yield each holder with the storage of a tensor in its newest item."""
    for name, items in variables():
        if type(items) in (list, deque) and len(items) > 1:
            limit = getattr(items, "maxlen", None)
            holder = Holder(name, limit and limit - len(items), len(items))
            yield from ((each, holder) for each in _storages_in(items[-1]))


def _storages_in(item: object) -> Iterator[int]:
    parts = item.values() if type(item) is dict else item if type(item) in (tuple, list) else [item]
    for each in parts:  # type: ignore[attr-defined]
        if issubclass(type(each), torch.Tensor):
            local = local_part(each)
            if is_plain(local) and local.layout is torch.strided:
                yield storage_number(local.untyped_storage())
