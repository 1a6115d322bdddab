"""Keeping all that a program's step computes. Its tensors are known by name before it runs."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from meshtrace.capture.declared_step import Step, named_leaves, output_leaves, seed_everything
from meshtrace.capture.events import StepDeclared, StepReturned
from meshtrace.capture.sites import clean_name
from meshtrace.capture.stream import Stream
from meshtrace.verifying.gradients import Taken, gradients_at_optimizers
from meshtrace.verifying.inputs import Inputs
from meshtrace.verifying.noise import largest_number
from meshtrace.verifying.parts import Part, kept
from meshtrace.verifying.quantities import Quantity, QuantityKind
from meshtrace.verifying.records import Record, Start
from meshtrace.verifying.rounding import OtherRounding


class MarkedStep:
    def __init__(self, record: Record, inputs: Inputs, rounding: OtherRounding) -> None:
        self._record, self._inputs, self._rounding = record, inputs, rounding
        #: The gradients that optimizers took.
        self._taken: dict[Quantity, object] = {}

    def listen(self, stream: Stream) -> None:
        stream.listen(StepDeclared, self._before)
        stream.listen(StepReturned, self._after)

    def hooks(self) -> AbstractContextManager[None]:
        step, counts = self._step, Counter[str]()

        def note(taken: list[Taken]) -> None:
            names = {id(tensor): name for name, tensor in step.tensors().items()}
            names |= {id(tensor): name for name, tensor in differentiable(step).items()}
            for weight, gradient in taken:
                if (name := names.get(id(weight))) is not None:
                    counts[name] += 1
                    is_own = weight.requires_grad or name in self._watched
                    kind: QuantityKind = "gradient" if is_own else "master gradient"
                    self._taken[Quantity(kind, name, counts[name])] = gradient

        return gradients_at_optimizers(note)

    def _before(self, event: StepDeclared) -> None:
        self._step, self._trains = event.step, event.trains
        self._watched, record = differentiable(event.step), self._record
        record.has_backward = event.has_backward
        for tensor in self._watched.values():
            if not tensor.is_leaf:
                tensor.retain_grad()
        for quantity, tensor in _state(event.step).items():
            kind: Any = quantity.kind
            record.starts[quantity.name] = Start(kind, None, Part.of(tensor))
        inputs = event.step.tensors()
        record.largest_input = largest_number(Part.of(each).values for each in inputs.values())
        self._inputs.add(inputs | self._watched)
        self._rounding.spare(self._watched.values())
        seed_everything()  # Building and compiling may have drawn otherwise on the two sides.

    def _after(self, event: StepReturned) -> None:
        self._outputs = event.outputs

    def finish(self) -> None:
        outputs = dict(output_leaves(self._outputs))
        self._inputs.add_outputs(outputs)
        values = {Quantity("output", name): value for name, value in outputs.items()}
        if self._trains:
            values |= self._taken
            # FSDP swaps its parameters while it runs, and may not have swapped them all back.
            now = differentiable(self._step)
            for name, tensor in self._watched.items():
                gradient = now.get(name, tensor).grad if tensor.grad is None else tensor.grad
                values[Quantity("gradient", name)] = gradient
            values |= _state(self._step)
        self._record.values = {q: kept(_without_partials(each)) for q, each in values.items()}


def differentiable(step: Step) -> dict[str, torch.Tensor]:
    """Return the inputs, parameters and captured tensors that take a gradient, by name."""
    named = [leaf for name, value in step.named_arguments() for leaf in named_leaves(name, value)]
    for prefix, root in step.modules().items():
        named += [(clean_name(name), weight) for name, weight in root.named_parameters(prefix)]
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in (*named, *step.reachable()):
        if isinstance(value, torch.Tensor) and (
            value.requires_grad or isinstance(value, torch.nn.Parameter)
        ):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def _state(step: Step) -> dict[Quantity, torch.Tensor]:
    leaves = (each for each in differentiable(step).items() if each[1].is_leaf)
    state = {Quantity("weight", name): tensor for name, tensor in leaves}
    for prefix, root in step.modules().items():
        state |= {Quantity("buffer", clean_name(n)): b for n, b in root.named_buffers(prefix)}
    return state


def _without_partials(value: object) -> object:
    """Reduce a DTensor's partial placements, of which some kinds are no plain sum or maximum.

    It takes one axis at a time, which keeps to the plainest all_reduce.
    """
    if isinstance(value, DTensor):
        for dim in (dim for dim, each in enumerate(value.placements) if each.is_partial()):
            placements = [*value.placements[:dim], Replicate(), *value.placements[dim + 1 :]]
            value = value.redistribute(placements=placements)
    return value


def random_gradient(output: torch.Tensor) -> torch.Tensor:
    """Return a gradient to start the backward from, the same on every rank.

    All ones would hide shards in the wrong order, and any error before a softmax.
    """
    values = torch.rand(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    whole = values.add(0.5).to(output.device, output.dtype)
    if not isinstance(output, DTensor):
        return whole
    placements = [Replicate() if each.is_partial() else each for each in output.placements]
    return distribute_tensor(whole, output.device_mesh, placements, src_data_rank=None)
