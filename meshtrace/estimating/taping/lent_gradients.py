"""The memory of the gradients that a replayed backward gives.

Those tensors are kept from step to step. A real job has them only until it drops its gradients.
"""

import weakref
from collections.abc import Sequence

import torch

from meshtrace._torch.dispatch import local_part
from meshtrace.estimating.taping.buffers import Buffer, Buffers
from meshtrace.estimating.taping.tape import Place

_IN_BACKWARD = Place("backward", None, None)


class LentGradients:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._weight: weakref.ref[torch.Tensor] | None = None
        self._lent: list[Buffer] = []

    def lend(self, weights: Sequence[torch.Tensor]) -> None:
        if not weights:
            return
        self._release()
        self._weight, buffers = weakref.ref(weights[0]), self._buffers
        for gradient in (each.grad for each in weights if each.grad is not None):
            buffers.leave_out(gradient)
            size, is_on_host = local_part(gradient).nbytes, buffers.is_on_host(gradient)
            self._lent.append(
                buffers.allocate(size, _IN_BACKWARD, "gradients", is_on_host=is_on_host)
            )

    def look(self) -> None:
        """Free the gradients if the script has dropped them, or their model."""
        if self._weight is not None and getattr(self._weight(), "grad", None) is None:
            self._release()

    def _release(self) -> None:
        for buffer in self._lent:
            buffer.holders = 1
            self._buffers.release(buffer)
        self._weight, self._lent = None, []
