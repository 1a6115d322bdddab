"""Keeping all that a program's step computes. Its tensors are known by name before it runs."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.optimizers import weights_of
from meshtrace._torch.patching import together
from meshtrace.capture.declared_step import Step, named_leaves, output_leaves, seed_everything
from meshtrace.capture.events import StepDeclared, StepReturned
from meshtrace.capture.sites import clean_name
from meshtrace.capture.stream import Stream
from meshtrace.verifying.gradients import Taken, gradients_at_optimizers, out_of_reach
from meshtrace.verifying.inputs import Inputs
from meshtrace.verifying.noise import largest_number
from meshtrace.verifying.parts import Part, has_values, is_freed, kept
from meshtrace.verifying.quantities import Quantity, QuantityKind
from meshtrace.verifying.records import Record, Start
from meshtrace.verifying.rounding import OtherRounding
from meshtrace.verifying.scratch import attributes_of, scratch_among


class MarkedStep:
    def __init__(self, record: Record, inputs: Inputs, rounding: OtherRounding) -> None:
        self._record, self._inputs, self._rounding = record, inputs, rounding
        #: The gradients that optimizers took.
        self._taken: dict[Quantity, object] = {}
        self._counts = Counter[str]()
        #: The tensors that an optimizer holds, and no module.
        self._masters: dict[str, torch.Tensor] = {}

    def listen(self, stream: Stream) -> None:
        stream.listen(StepDeclared, self._before)
        stream.listen(StepReturned, self._after)

    def hooks(self) -> AbstractContextManager[None]:
        return together(
            register_optimizer_step_pre_hook(self._before_update),
            gradients_at_optimizers(self._note_gradients),
        )

    def _names(self) -> dict[int, str]:
        named = (self._step.tensors(), self._masters, self._watched, differentiable(self._step))
        return {id(tensor): name for each in named for name, tensor in each.items()}

    @disable_dynamo
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        """Note the first values of the tensors that only an optimizer holds."""
        names, starts = self._names(), self._record.starts
        weights = (each for root in self._step.modules().values() for each in root.parameters())
        in_modules = {names.get(id(each)) for each in weights}
        for tensor in weights_of(optimizer):
            name = names.get(id(tensor), f"parameter {len(self._masters)} (an optimizer's own)")
            if name not in in_modules and name not in self._masters:
                self._masters[name] = tensor
                if name in self._watched and name in starts:
                    starts[name] = Start("weight", None, starts[name].value)
                elif has_values(tensor):
                    starts[name] = Start("weight", None, Part.of(tensor))

    def _note_gradients(self, taken: list[Taken]) -> None:
        names = self._names()
        self._record.out_of_reach = self._record.out_of_reach or out_of_reach(taken)
        for weight, gradient in taken:
            name = names.get(id(weight), "")
            if name in self._record.starts or name in self._watched:
                self._counts[name] += 1
                is_own = name in self._watched or name not in self._masters
                kind: QuantityKind = "gradient" if is_own else "master gradient"
                self._taken[Quantity(kind, name, self._counts[name])] = gradient

    def _before(self, event: StepDeclared) -> None:
        self._step, self._trains = event.step, event.trains
        self._watched, record = differentiable(event.step), self._record
        record.has_backward = event.has_backward
        for tensor in self._watched.values():
            if not tensor.is_leaf:
                tensor.retain_grad()
        scratch = _scratch(event.step, ())
        self._versions = {q.name: _version(tensor) for q, tensor in scratch.items()}
        for quantity, tensor in (self._state() | scratch).items():
            kind: Any = quantity.kind
            record.starts[quantity.name] = Start(kind, "", Part.of(tensor))
        inputs = {name: each for name, each in event.step.tensors().items() if has_values(each)}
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
            values |= self._state()
        # What is returned is compared as an output, and a master by its gradients.
        others = [each for each in outputs.values() if isinstance(each, torch.Tensor)]
        for quantity, tensor in _scratch(self._step, [*others, *self._masters.values()]).items():
            values[quantity] = tensor
            if _version(tensor) != self._versions.get(quantity.name):
                self._record.written_in_place.add(quantity.name)
        self._record.values = {q: kept(_without_partials(each)) for q, each in values.items()}

    def _state(self) -> dict[Quantity, torch.Tensor]:
        state = _state(self._step)
        self._record.freed.update(q.name for q, tensor in state.items() if is_freed(tensor))
        return {q: tensor for q, tensor in state.items() if q.name not in self._record.freed}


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


def _scratch(step: Step, others: Iterable[torch.Tensor]) -> dict[Quantity, torch.Tensor]:
    roots = step.modules().items()
    modules = [
        (clean_name(n), m) for prefix, root in roots for n, m in root.named_modules(None, prefix)
    ]
    named = (*step.reachable(), *attributes_of(modules))
    found = scratch_among(named, [*_state(step).values(), *others])
    return {Quantity("scratch", name): tensor for name, tensor in found.items()}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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
