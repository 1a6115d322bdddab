"""Sampling what a side of ``verify`` is given: its weights, its data and its dropout."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_current_modes, local_part, without_torch_functions
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.capture.provenance.contents import Contents, digest
from meshtrace.ir.lineage import LEARNT, Form
from meshtrace.verifying.origins import Origins, python_draws
from meshtrace.verifying.parts import has_values
from meshtrace.verifying.samples import Sample, SampleKey, Seen

#: By the bytes of a float. Other data moves a mean of n numbers by about one part in the root of n.
_SLACK = {1: 1e-2, 2: 1e-4, 4: 1e-6, 8: 1e-9}
#: The third sum takes each number as if it were at most so large, so that a mask drowns nothing.
_BOUND = 30.0
_ANY = torch.zeros(())


def sample(tensor: torch.Tensor, source: str | None = None) -> Sample | None:
    """Return a few sums over a tensor, or None if its own numbers say nothing."""
    if not has_values(tensor) or (
        isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements)
    ):
        return None
    with without_torch_functions(), disable_current_modes(), torch.no_grad():
        local = local_part(tensor).detach().to_dense().cpu().contiguous()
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
        self.origins = Origins(contents)
        self._seen: dict[SampleKey, list[Sample]] = defaultdict(list)
        #: The Python numbers that have met the weights in this step.
        self._floats: list[float] = []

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
            data = (
                list(self._data_among(getattr(func, "__name__", ""), tensors))
                if is_training
                else []
            )
            detached = (t for t in tensors if is_training and not t.requires_grad)
            gathers = list(filter(None, map(self.origins.gather_of, detached)))
        nodes, before = self._contents.nodes, len(self._contents.nodes)
        result = func(*args, **(kwargs or {}))
        # Only now is the step known, since a step starts with the first op of its forward.
        if is_training and (step := self._step()):
            for label, taken, is_input in data:
                self._seen[SampleKey(step, "data", label)].append(taken)
                if is_input:
                    self.origins.mark_activations(range(before, len(nodes)))
            for line in gathers:
                self._seen[SampleKey(step, "gathered", line)] = []
            self._floats += (each for each in args if isinstance(each, float))
            made = (nodes[number] for number in range(before, len(nodes)))
            if any(each.form is Form.DRAWN and each.traits & LEARNT for each in made):
                self._add(SampleKey(step, "dropout", ""), _ANY)
        return result

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Sample the tensors that a step starts from."""
        for name, tensor in tensors.items():
            kind = "weights" if isinstance(tensor, nn.Parameter) else "input"
            self._add(SampleKey(0, kind, name), tensor)  # type: ignore[arg-type]

    def add_outputs(self, outputs: Mapping[str, object]) -> None:
        for name, value in outputs.items():
            if isinstance(value, torch.Tensor | float):
                self._add(SampleKey(1, "output", name), torch.as_tensor(value))

    def end_step(self, rates: list[float]) -> None:
        floats, self._floats = self._floats, []
        self.origins.end_step()
        with without_torch_functions(), disable_current_modes():
            if floats and python_draws() is not None:
                self._add(
                    SampleKey(self._step(), "draws", ""), torch.tensor(floats, dtype=torch.float64)
                )
            self._add(
                SampleKey(self._step(), "rate", ""), torch.tensor(max(rates), dtype=torch.float64)
            )

    @property
    def seen(self) -> Seen:
        return dict(self._seen)

    def _data_among(
        self, function: str, tensors: list[torch.Tensor]
    ) -> Iterator[tuple[Hashable, Sample, bool]]:
        """Yield the data with its label, and whether the function makes activations of it."""
        contents = self._contents
        weight = next((tuple(t.shape) for t in tensors if isinstance(t, nn.Parameter)), None)
        for tensor in tensors:
            is_fixed = tensor.requires_grad or isinstance(tensor, nn.Parameter) or not tensor.dim()
            if is_fixed or contents.nodes[contents.value(local_part(tensor))].traits & LEARNT:
                continue
            if not (taken := sample(tensor, frames.user_line())):
                continue
            origins = self.origins.of(tensor)
            # Positions that go into an embedding are no input: the true one may be added later.
            is_input = tensor.is_floating_point() or origins != frozenset()
            learnt = (each for each in tensors if each.requires_grad)
            if origins is not None and all(map(self.origins.is_activation, learnt)):
                # Numbers from Python leave no trace in the tensor that they go into.
                taken = taken._replace(origins=origins | {python_draws() or 0})
            yield (function, weight, str(tensor.dtype)), taken, is_input

    def _add(self, slot: SampleKey, tensor: torch.Tensor) -> None:
        if (taken := sample(tensor, frames.user_line() if slot.step else None)) is not None:
            self._seen[slot].append(taken)
