"""Tells data sets apart by what they hold, without fetching a sample."""

import itertools
from collections.abc import Sized
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy
import torch
from torch.utils.data import Dataset, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch.dispatch import hidden_from_modes, is_plain
from meshtrace._torch.loaders import LoaderIterator, dataset_of
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.variables import attributes

#: How many items of a list or a tensor are looked at, how many members of an object, and how deep.
_ITEMS, _MEMBERS, _DEPTH = 8, 32, 5
_MAX_ELEMENTS = 1 << 16
_PLAIN = (int, float, str, bytes, bool, range)


class Look:
    """A hash of a data set's attributes, and of the variables that it reads for a sample."""

    def __init__(self, dataset: object, *, opens_torchs: bool = False) -> None:
        """With ``opens_torchs``, what a ``TensorDataset`` or the like holds counts too."""
        self._opens_torchs = opens_torchs
        self._length, self._seen = -1, set[int]()
        with suppress(NotImplementedError, TypeError):
            self._length = len(dataset) if isinstance(dataset, Sized) else -1
        #: Whether it has seen a list of all samples, and whether it could not read some tensor.
        self._has_a_list = self.has_blanks = False
        self.hash = hash((self._length, self._of(dataset, _DEPTH)))

    @property
    def has_a_table(self) -> bool:
        return self._has_a_list and not self.has_blanks

    def _of(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind in _PLAIN or issubclass(kind, PurePath | numpy.generic):
            return value if kind is bytes else str(value)
        if not depth or id(value) in self._seen:
            return ""
        self._seen.add(id(value))
        if issubclass(kind, torch.Tensor | numpy.ndarray):
            return self._of_array(value) if value.ndim else ""
        if kind in (list, tuple):
            # A list of indices, as a Subset has, says nothing of the samples.
            self._has_a_list |= len(value) == self._length > 0 and type(value[0]) is not int
            return len(value), *(self._of(each, depth - 1) for each in _some(value))
        is_opened = self._opens_torchs and kind.__module__ == Dataset.__module__
        members = value if kind is dict else vars(value) if is_opened else attributes(value)
        own = itertools.islice(members.values(), _MEMBERS)
        return kind.__name__, *(self._of(each, depth - 1) for each in (*own, *_read_by(kind)))

    def _of_array(self, array: Any) -> object:
        self._has_a_list |= len(array) == self._length and array.ndim > 1
        if isinstance(array, numpy.ndarray):
            return array.shape, str(_some(array).flat[:_MAX_ELEMENTS].tolist())
        with hidden_from_modes():
            is_dense = is_plain(array) and array.layout is torch.strided and not array.is_nested
            digest = digest_of_values(_some(array)) if is_dense else None
        self.has_blanks |= digest is None
        return digest or 0


class Looks:
    """Remembers them without keeping a data set alive, since it may hold tensors on the GPU."""

    def __init__(self) -> None:
        self._first = WeakIdKeyDictionary()
        self._contents = WeakKeyDictionary[LoaderIterator, int]()
        #: A number for each data set whose tensors cannot be read.
        self._numbers, self._next_number = WeakIdKeyDictionary(), itertools.count()

    def contents(self, iterator: LoaderIterator) -> int:
        """Return a hash of what the data set has held since this epoch began."""
        if iterator not in self._contents:
            look = Look(dataset := dataset_of(iterator), opens_torchs=True)
            is_unread = look.has_blanks and type(dataset).__module__ == Dataset.__module__
            number = is_unread and self._numbers.setdefault(dataset, next(self._next_number))
            self._contents[iterator] = hash((look.hash, number))
        return self._contents[iterator]

    def at_first(self, iterator: LoaderIterator) -> Look:
        """A plain list has no weak references, and so is looked at once for each epoch."""
        dataset = dataset_of(iterator)
        key = dataset if type(dataset).__weakrefoffset__ else iterator
        if key not in self._first:
            self._first[key] = Look(dataset)
        return cast(Look, self._first[key])


def _some(items: Any) -> Any:
    return items[:: len(items) // _ITEMS + 1]


def _read_by(kind: type) -> list[object]:
    function = getattr(
        kind, "__iter__" if issubclass(kind, IterableDataset) else "__getitem__", None
    )
    if not isinstance(function, FunctionType):
        return []
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    with suppress(ValueError):  # A cell may be empty.
        found += (each.cell_contents for each in function.__closure__ or ())
    return [each for each in found if not (callable(each) or isinstance(each, ModuleType))]
