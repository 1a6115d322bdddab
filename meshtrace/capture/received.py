"""The activations that a pipeline's stage receives between steps, where its next step starts."""

import sys
from collections.abc import Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import storage_of
from meshtrace._torch.modes import operands
from meshtrace.capture.events import OpRan
from meshtrace.ir import Collective

_COPYING = ("clone", "_to_copy")


class Received:
    """A tensor is taken for an activation if nothing has computed on it when the forward starts."""

    def __init__(self) -> None:
        #: The index of the call that has filled each storage.
        self._waiting: dict[StorageWeakRef, int] = {}
        self._calls: set[int] = set()

    def add(self, tensors: Sequence[torch.Tensor], index: int) -> None:
        self._calls.add(index)
        for tensor in tensors:
            if tensor.is_floating_point() and tensor.numel() > 1:
                self._waiting[storage_of(tensor)] = index

    def see_op(self, event: OpRan) -> None:
        op = event.op
        if not self._waiting or op.is_view or comm_ops.role_of(op):
            return
        given = (
            each for each in operands(event.args, event.kwargs) if each.layout is torch.strided
        )
        indices = [
            self._waiting.pop(each) for each in map(storage_of, given) if each in self._waiting
        ]
        # What autograd records is part of the forward, though no module has run yet.
        is_passed_on = op._opname in _COPYING or (
            torch.is_grad_enabled() and not op._schema.is_mutable
        )
        for tensor in comm_ops.tensors_in(event.result) if indices and is_passed_on else ():
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.layout is torch.strided:
                self._waiting[storage_of(tensor)] = min(indices)

    def first(self, calls: Sequence[Collective]) -> int:
        """Return the index of the first such call, or of those before it that told its shape."""
        alive = (index for storage, index in self._waiting.items() if not storage.expired())
        first = min(alive, default=sys.maxsize)
        while first - 1 in self._calls and calls[first - 1].peer == calls[first].peer:
            first -= 1
        return first
