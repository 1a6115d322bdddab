"""Copies of a stream that are as independent as those in forked workers, and share its data."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy
import torch
from torch.utils.data import ChainDataset, IterableDataset

from meshtrace._torch import frames
from meshtrace._torch.generators import GENERATORS

#: A larger array is the data, and no order or position. So are the items of a longer container.
_MAX_BYTES, MAX_ITEMS = 1 << 24, 64
_DEPTH = 12
_CONTAINERS = (list, dict, set, deque, Counter, OrderedDict, defaultdict)
#: In other packages workers may wait for each other, which they cannot do in one process.
_PACKAGES = ("datasets", "webdataset")


def can_be_copied(dataset: object) -> bool:
    """Return whether it is a stream of the user's or of a known package, or only wraps such."""
    kind = type(dataset)
    if not issubclass(kind, IterableDataset):
        return False
    if kind is ChainDataset:
        return type(parts := vars(dataset)["datasets"]) is list and all(map(can_be_copied, parts))
    if kind.__module__.startswith("accelerate."):
        return can_be_copied(vars(dataset).get("dataset"))
    return _is_known(kind)


class Copies:
    """Those of one worker."""

    def __init__(self) -> None:
        self._by_id: dict[int, object] = {}
        #: Each stream or helper that has been copied, with its copy.
        self.objects: list[tuple[object, object]] = []

    def of(self, value: Any, depth: int = _DEPTH) -> object:
        kind: Any = type(value)
        if id(value) in self._by_id or not depth:
            return self._by_id.get(id(value), value)
        own: Any = value
        if kind in GENERATORS:
            own = copy.deepcopy(value)
        elif kind is torch.Generator:
            own = value.clone_state()
        elif kind in (list, tuple) and len(value) <= MAX_ITEMS:
            own = kind(self.of(each, depth - 1) for each in value)
        elif kind is dict and len(value) <= MAX_ITEMS:
            own = dict(self._items_of(value, depth))
        elif kind in _CONTAINERS or (kind is numpy.ndarray and value.nbytes <= _MAX_BYTES):
            own = copy.copy(value)
        elif can_be_copied(value) or _is_a_helper(kind):
            own = self._by_id[id(value)] = object.__new__(_without_finalizer(kind))
            vars(own).update(self._items_of(vars(value), depth))
            self.objects.append((value, own))
        self._by_id[id(value)] = own
        return own

    def _items_of(self, table: Any, depth: int) -> Iterator[tuple[Any, Any]]:
        return ((key, self.of(each, depth - 1)) for key, each in table.items())


def _is_known(kind: type) -> bool:
    return frames.is_own_class(kind) or str(kind.__module__).partition(".")[0] in _PACKAGES


def _is_a_helper(kind: type) -> bool:
    """Return whether it is a plain class, such as a reader or a shuffle buffer."""
    is_plain = all(map(_is_known, kind.__mro__[:-1])) and kind is not object
    return is_plain and not hasattr(kind, "__slots__")


@cache
def _without_finalizer(kind: type) -> type:
    """A worker's exit runs none, and a copy's would close what it shares with the rank."""
    members = {"__del__": lambda self: None, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), members) if hasattr(kind, "__del__") else kind
