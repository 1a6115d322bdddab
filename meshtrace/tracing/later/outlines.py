"""Arguments and results without their tensors: to compare them, and to make their like again."""

import io
import itertools
import pickle
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshtrace._torch.c10d import AsyncCollectiveTensor
from meshtrace._torch.dispatch import hidden_from_modes, is_plain, local_part
from meshtrace._torch.dtensor import DTensorSpec, spec_of, with_spec
from meshtrace._torch.storages import is_blank
from meshtrace.machine.tensors import blanks, marks

#: A call with more objects than this in its arguments is not worth a comparison.
_MAX_OBJECTS = 20_000
_AS_THEY_ARE = (type, FunctionType, nn.Module, torch.Generator, torch.distributed.ProcessGroup)


class NoOutline(Exception):
    """A value holds something that can be neither compared nor made again."""


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    spec: DTensorSpec | None
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        spec, local = (spec_of(tensor) if type(tensor) is DTensor else None), local_part(tensor)
        is_known = spec or is_plain(tensor) or type(tensor) is AsyncCollectiveTensor
        if not is_known or local.layout is not torch.strided or local.is_nested:
            raise NoOutline
        place = (local.shape, local.stride(), local.dtype, local.device)
        return cls(*place, spec, tensor.requires_grad)


class Pattern:
    """Makes tensors like one that a call has returned. Values that it had are now made up."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout, local = Layout.of(tensor), local_part(tensor)
        with hidden_from_modes():
            self._values = None if is_blank(local) else local.clone()

    def make(self) -> torch.Tensor:
        with hidden_from_modes():
            if self._values is None:
                local = blanks.blank(*self.layout[:4])
            else:
                marks.mark(local := self._values.clone(), marks.origin_here("value"))
        return with_spec(local, self.layout.spec) if self.layout.spec else local


class Outline:
    """A value as a pickle that leaves out its tensors, classes and modules. No file holds it."""

    def __init__(self, value: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self._others: list[object] = []
        counter, file, places = itertools.count(), io.BytesIO(), dict[int, int]()

        def persistent_id(each: object) -> int | None:
            if next(counter) > _MAX_OBJECTS:
                raise NoOutline
            if isinstance(each, torch.Tensor):
                if places.setdefault(id(each), len(places)) == len(self.tensors):
                    self.tensors.append(each)
                return places[id(each)]
            if isinstance(each, _AS_THEY_ARE):
                self._others.append(each)
                return -len(self._others)
            return None

        pickler = _Pickler(file)
        pickler.persistent_id, pickler.fast = persistent_id, True  # type: ignore[method-assign]
        try:
            pickler.dump(value)
        except Exception:
            raise NoOutline from None
        self._pickle = file.getvalue()

    def key(self) -> Hashable:
        """Return what is equal for values that differ only in what their tensors hold."""
        return self._pickle, *self._others, *map(Layout.of, self.tensors)

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        unpickler = _Unpickler(io.BytesIO(self._pickle))
        unpickler.persistent_load = lambda at: tensors[at] if at >= 0 else self._others[-at - 1]  # type: ignore[method-assign]
        return unpickler.load()


class _Pickler(pickle.Pickler):
    pass


class _Unpickler(pickle.Unpickler):
    pass


def layouts_in(value: object) -> Hashable:
    """Return those of a value's tensors, or else something that is equal to nothing."""
    try:
        return tuple(map(Layout.of, Outline(value).tensors))
    except NoOutline:
        return object()
