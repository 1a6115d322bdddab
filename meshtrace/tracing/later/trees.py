"""Tells quickly whether a model still has the same modules and weights."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from meshtrace._torch import wrappers

T = TypeVar("T")


def living(references: Iterable[Callable[[], T | None]]) -> Iterator[T]:
    return (each for each in map(operator.call, references) if each is not None)


def _contents(tables: Iterable[wrappers.Table]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, tables)))


class ModuleTree:
    """It holds the modules' tables, and lets go of them as soon as one of the modules is freed.

    A walk through the modules themselves would take a tenth of a replayed step.
    """

    def __init__(self, model: nn.Module, on_loss: Callable[[], None]) -> None:
        modules, self._on_loss = list(model.modules()), on_loss
        self._modules = [weakref.ref(each, self._see_loss) for each in modules]
        tables = wrappers.tables_of(modules)
        self._child_tables, self._weight_tables = (list(filter(None, each)) for each in tables)
        self._empty = [table for each in tables for table in each if not table]
        self._children = list(map(id, _contents(self._child_tables)))
        self._kinds, self._hooks = list(map(type, modules)), RemovableHandle.next_id
        self.lists_weights_as_torch_does = wrappers.lists_weights_as_torch_does(modules)
        self._is_whole = True
        #: The ids in the tables of weights, and where each weight is first among them.
        self._ids: list[int] | None = None
        self._places: list[int] = []
        self._weights: list[Callable[[], torch.Tensor | None]] = []
        #: It rises whenever the model gets other weights.
        self.version = 0

    def _see_loss(self, _: object) -> None:
        on_loss = self._on_loss
        self.close()
        on_loss()

    def close(self) -> None:
        """Let go of the tables, and tell of no more losses."""
        self._is_whole, self._on_loss = False, lambda: None
        self._child_tables, self._weight_tables, self._empty = [], [], []

    @property
    def modules(self) -> list[nn.Module]:
        return list(living(self._modules))

    def is_unchanged(self) -> bool:
        if self._hooks != RemovableHandle.next_id:  # ``fully_shard`` also changes classes.
            self._is_whole &= self._kinds == list(map(type, self.modules))
            self._hooks = RemovableHandle.next_id
        children = list(map(id, _contents(self._child_tables)))
        return self._is_whole and children == self._children and not any(self._empty)

    def weights(self) -> list[torch.Tensor]:
        """Return what ``parameters()`` gives now."""
        found = _contents(self._weight_tables)
        if (ids := list(map(id, found))) != self._ids:
            places = {number: place for place, number in reversed(list(enumerate(ids)))}
            self._ids, self._places = ids, sorted(n for e, n in places.items() if e != id(None))
            # A new weight may get the id of a dead one.
            self._weights = [weakref.ref(found[n], self._forget_ids) for n in self._places]
            self.version += 1
        return list(map(found.__getitem__, self._places))

    def _forget_ids(self, _: object) -> None:
        self._ids = None

    def last_weights(self) -> Iterator[torch.Tensor]:
        """Yield what ``weights`` gave last."""
        return living(self._weights)
