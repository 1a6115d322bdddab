"""Sampling what a side of ``verify`` is given: its weights, its data and its dropout."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_current_modes, local_part, without_torch_functions
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.capture.provenance.contents import Contents, digest
from meshtrace.ir.lineage import LEARNT, Form
from meshtrace.worker.verifying.samples import Sample, Seen, Slot

#: By the bytes of a float. Other data moves a mean of n numbers by about one part in the root of n.
_SLACK = {1: 1e-2, 2: 1e-4, 4: 1e-6, 8: 1e-9}
#: The third sum takes each number as if it were at most so large, so that a mask drowns nothing.
_BOUND = 30.0
_ANY = torch.zeros(())


def sample(tensor: torch.Tensor, source: str | None = None) -> Sample | None:
    """None for a tensor whose own numbers say nothing."""
    if tensor.is_meta or (
        isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements)
    ):
        return None
    with without_torch_functions(), disable_current_modes(), torch.no_grad():
        local = local_part(tensor).detach().to_dense().contiguous()
        x = (local.abs() if local.is_complex() else local).double().nan_to_num(0, 0, 0)
        sums = tuple(
            float(each.sum()) for each in (x, x.abs(), x.clamp(-_BOUND, _BOUND) ** 2, x.sin())
        )
        slack = _SLACK.get(local.itemsize, 0) if local.is_floating_point() else 1e-12
        is_plain = not isinstance(tensor, DTensor)
        return Sample(
            tuple(local.shape), local.numel(), sums, slack, digest(local), is_plain, source
        )


class Inputs(TorchFunctionMode):
    """Data is a tensor that no weight went into, where it meets one that takes a gradient.

    This looks at functions and not at ops, since those are the same however a model is sharded.
    """

    def __init__(self, contents: Contents, step: Callable[[], int] = lambda: 1) -> None:
        super().__init__()
        self._contents, self._step = contents, step
        self._seen: dict[Slot, list[Sample]] = defaultdict(list)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        with without_torch_functions():
            tensors = operands(args, kwargs or {})
            is_training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
            if is_training := is_training and self._step() > 0:
                self._see_data(getattr(func, "__name__", ""), tensors)
        nodes, before = self._contents.nodes, len(self._contents.nodes)
        result = func(*args, **(kwargs or {}))
        made = (nodes[number] for number in range(before, len(nodes)))
        if is_training and any(each.form is Form.DRAWN and each.traits & LEARNT for each in made):
            self._add(Slot(self._step(), "dropout", ""), _ANY)
        return result

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Those that a step starts from."""
        for name, tensor in tensors.items():
            kind = "weights" if isinstance(tensor, nn.Parameter) else "input"
            self._add(Slot(0, kind, name), tensor)  # type: ignore[arg-type]

    def add_rates(self, rates: list[float]) -> None:
        with without_torch_functions(), disable_current_modes():
            self._add(Slot(self._step(), "rate", ""), torch.tensor(max(rates), dtype=torch.float64))

    @property
    def seen(self) -> Seen:
        return dict(self._seen)

    def _see_data(self, function: str, tensors: list[torch.Tensor]) -> None:
        contents = self._contents
        weight = next((tuple(t.shape) for t in tensors if isinstance(t, nn.Parameter)), None)
        for tensor in tensors:
            is_fixed = tensor.requires_grad or isinstance(tensor, nn.Parameter) or not tensor.dim()
            if not (is_fixed or contents.nodes[contents.value(local_part(tensor))].traits & LEARNT):
                self._add(Slot(self._step(), "data", (function, weight, str(tensor.dtype))), tensor)

    def _add(self, slot: Slot, tensor: torch.Tensor) -> None:
        if (taken := sample(tensor, frames.user_line() if slot.step else None)) is not None:
            self._seen[slot].append(taken)
