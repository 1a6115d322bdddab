"""Noticing that a job updates its weights without a ``torch.optim.Optimizer``."""

import gc
import weakref
from collections.abc import Iterable

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import frames
from meshtrace._torch.dispatch import hidden_from_modes, local_part

#: A job that has an Optimizer may touch its weights before it steps, as SAM does. After so many
#: such rounds without a step, it is taken never to call that optimizer.
_PATIENCE = 4


def an_optimizer_exists() -> bool:
    return any(issubclass(type(each), Optimizer) for each in gc.get_objects())


class HandUpdates:
    def __init__(self) -> None:
        #: The leaves that ask for a gradient, of this round's forwards.
        self._leaves = WeakIdKeyDictionary()
        #: After a backward: those that have got a gradient, and their memory.
        self._trained: list[weakref.ref[torch.Tensor]] | None = None
        self._memory: set[int] = set()
        self._rounds = 0
        self._has_optimizer: bool | None = None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for each in self._trained or () if (weight := each()) is not None]

    def see_forward(self, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf:
                self._leaves[tensor] = None

    def see_backward(self) -> None:
        self._trained = None

    def look(self, others: Iterable[torch.Tensor]) -> None:
        """Find the weights with gradients, once after each backward. Modules hold the ``others``."""
        if self._trained is None:
            self.see_forward(others)
            trained = [each for each in self._leaves if each.grad is not None]
            self._trained = list(map(weakref.ref, trained))
            self._memory = set(_memory_of(trained))

    def is_written(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Return whether a write to these tensors is an update."""
        if self._memory.isdisjoint(_memory_of(tensors)):
            return False
        return not any(map(frames.FSDP.runs, frames.torchs_callers())) and self._counts()

    def is_over(self) -> bool:
        """Return whether all gradients are gone, alone or along with their weights."""
        is_cleared = all(each.grad is None for each in self.weights)
        return bool(self._trained) and is_cleared and self._counts()

    def _counts(self) -> bool:
        self._memory = set()
        if self._has_optimizer is None:
            self._has_optimizer = an_optimizer_exists()
        self._rounds += 1
        return not self._has_optimizer or self._rounds >= _PATIENCE


def _memory_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    with hidden_from_modes():
        local = [each for each in map(local_part, tensors) if each.layout is torch.strided]
        return [id(each.untyped_storage()) for each in local if each.numel()]
