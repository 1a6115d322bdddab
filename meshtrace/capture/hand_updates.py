"""Noticing that a job updates its weights without a ``torch.optim.Optimizer``."""

import gc
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import TypeVar

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import frames
from meshtrace._torch.dispatch import hidden_from_modes, local_part

#: A job that has an Optimizer may touch its weights before it steps, as SAM does. After so many
#: such rounds without a step, it is taken never to call that optimizer.
PATIENCE = 4
T = TypeVar("T")


def living(kind: type[T]) -> list[T]:
    """Return all objects of a class. It takes a tenth of a second."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def an_optimizer_exists() -> bool:
    return bool(living(Optimizer))


class HandUpdates:
    def __init__(self) -> None:
        #: The leaves that ask for a gradient, of this round's forwards.
        self._leaves = WeakIdKeyDictionary()
        #: After a backward: those that have got a gradient, and their memory.
        self._trained: list[weakref.ref[torch.Tensor]] | None = None
        self._memory: set[int] = set()
        self._rounds = 0
        self._of_modules: set[int] = set()

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for each in self._trained or () if (weight := each()) is not None]

    def see_forward(self, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf:
                self._leaves[tensor] = None

    def see_backward(self) -> None:
        self._trained = None

    @cached_property
    def has_optimizer(self) -> bool:
        return an_optimizer_exists()

    def look(self, of_modules: Iterable[torch.Tensor]) -> bool:
        """Find the weights with gradients. Return whether that was due, as after each backward."""
        if self._trained is not None:
            return False
        self.see_forward(held := list(of_modules))
        trained = [each for each in self._leaves if each.grad is not None]
        self._trained, self._memory = list(map(weakref.ref, trained)), set(_memory_of(trained))
        self._of_modules = {id(each) for each in held if each.grad is not None}
        return True

    def is_written(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Return whether a write to these tensors is an update."""
        if self._memory.isdisjoint(_memory_of(tensors)):
            return False
        return not any(map(frames.FSDP.runs, frames.torchs_callers())) and self._counts()

    def is_over(self, of_modules: Iterable[torch.Tensor]) -> bool:
        """Return whether all gradients are gone, or the modules have got other weights."""
        is_cleared = all(each.grad is None for each in self.weights)
        is_replaced = self._of_modules and self._of_modules.isdisjoint(map(id, of_modules))
        return bool(self._trained and (is_cleared or is_replaced)) and self._counts()

    def _counts(self) -> bool:
        self._memory, self._rounds = set(), self._rounds + 1
        return not self.has_optimizer or self._rounds >= PATIENCE


def _memory_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    with hidden_from_modes():
        local = [each for each in map(local_part, tensors) if each.layout is torch.strided]
        return [id(each.untyped_storage()) for each in local if each.numel()]
