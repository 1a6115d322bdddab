"""Copies of a stream that are as independent as those in forked workers, and share its data."""

import copy
import dis
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import ChainDataset, IterableDataset

from meshtrace._torch import frames
from meshtrace._torch.generators import GENERATORS

#: A larger array is the data, and no order or position. So are the items of a longer container.
_MAX_BYTES, _MAX_ITEMS = 1 << 24, 64
_DEPTH = 8


def can_be_copied(dataset: object) -> bool:
    """Return whether it is a stream of the user's, or one that only wraps such streams."""
    kind = type(dataset)
    if not issubclass(kind, IterableDataset) or hasattr(kind, "__del__"):
        return False
    if kind is ChainDataset:
        return type(parts := vars(dataset)["datasets"]) is list and all(map(can_be_copied, parts))
    if kind.__module__.startswith("accelerate."):
        return can_be_copied(vars(dataset).get("dataset"))
    return frames.is_own_class(kind)


def sets_what_copies_share(function: Any) -> bool:
    """Return whether a ``worker_init_fn`` sets a global, or a member of one."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    owner = None
    for each in dis.get_instructions(code) if code else ():
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF") or each.argval == "environ":
            return True
        if each.opname == "STORE_ATTR" and owner in ("LOAD_GLOBAL", "LOAD_DEREF"):
            return True
        owner = each.opname
    return False


def as_after_a_fork(dataset: object) -> object:
    return _copy_of(dataset, {}, _DEPTH) if can_be_copied(dataset) else dataset


def _copy_of(value: Any, copies: dict[int, object], depth: int) -> object:
    kind: Any = type(value)
    if id(value) in copies or not depth:
        return copies.get(id(value), value)
    own: Any = value
    if kind in GENERATORS:
        own = copy.deepcopy(value)
    elif kind is torch.Generator:
        own = value.clone_state()
    elif kind in (list, tuple) and len(value) <= _MAX_ITEMS:
        own = kind(_copy_of(each, copies, depth - 1) for each in value)
    elif kind is dict and len(value) <= _MAX_ITEMS:
        own = dict(_copied_items(value, copies, depth))
    elif kind in (list, dict, set, deque) or (kind is numpy.ndarray and value.nbytes <= _MAX_BYTES):
        own = copy.copy(value)
    elif can_be_copied(value) or _is_a_helper(kind):
        own = copies[id(value)] = object.__new__(kind)
        vars(own).update(_copied_items(vars(value), copies, depth))
    copies[id(value)] = own
    return own


def _copied_items(table: Any, copies: dict[int, object], depth: int) -> Iterator[tuple[Any, Any]]:
    return ((key, _copy_of(each, copies, depth - 1)) for key, each in table.items())


def _is_a_helper(kind: type) -> bool:
    """Return whether it is a plain class of the user's, such as a reader or a shuffle buffer."""
    is_plain = all(map(frames.is_own_class, kind.__mro__[:-1])) and kind is not object
    return is_plain and not (hasattr(kind, "__del__") or hasattr(kind, "__slots__"))
