"""Telling what each buffer holds: weights, gradients or an optimizer's state."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from meshtrace._torch.comm_ops import tensors_in
from meshtrace.estimating.taping.buffers import Buffer, Buffers
from meshtrace.estimating.taping.tape import Allocate, Place
from meshtrace.ir.estimates import Use

BEFORE_THE_STEP = Place("forward", None, None)
_UNKNOWN: tuple[Use, ...] = ("activations", "communication", "other")


class Labels:
    """A flat buffer that no module holds is known by what is copied into it, or out of it."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        #: What has been copied into each buffer since the last backward.
        self._sources: dict[int, list[Allocate]] = defaultdict(list)

    def label(self, tensors: Iterable[object], use: Use, module: str | None = None) -> None:
        for tensor in (each for each in tensors if isinstance(each, torch.Tensor)):
            if buffer := self._buffers.see(tensor, lambda: BEFORE_THE_STEP):
                made = buffer.allocation
                made.use = use
                if module is not None and made.place.module != module:
                    made.place = msgspec.structs.replace(made.place, module=module)
                if use == "gradients":
                    self._label_sources(made)

    def _label_sources(self, gradient: Allocate) -> None:
        for source in self._sources.pop(gradient.buffer, ()):
            if source.use in _UNKNOWN:
                source.use = "gradients"
                self._label_sources(source)

    def see_copy(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        """Note a copy that is made outside the model's forward and backward."""
        for target in (each.allocation for each in targets):
            self._sources[target.buffer] += (each.allocation for each in sources)
            are_weights = sources and all(each.allocation.use == "weights" for each in sources)
            if are_weights and target.use in _UNKNOWN and target.buffer < self._buffers.set_up:
                target.use = "weights"

    def forget_copies(self) -> None:
        self._sources.clear()

    def label_modules(self, names: Mapping[nn.Module, str]) -> None:
        for module, name in list(names.items()):
            weights = list(module.parameters(recurse=False))
            self.label((*weights, *module.buffers(recurse=False)), "weights", name)
            self.label((each.grad for each in weights if each.is_leaf), "gradients", name)

    def label_weights(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            self.label([weight], "weights")
            self.label([weight.grad if weight.is_leaf else None], "gradients")

    def label_state(self, optimizer: Optimizer) -> None:
        for weight, state in optimizer.state.items():
            owner = self._buffers.find(weight) if torch.is_tensor(weight) else None
            module = owner.allocation.place.module if owner else None
            self.label(tensors_in(state), "optimizer", module)
