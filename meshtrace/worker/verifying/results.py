"""Running a step, and gathering all that it computes: outputs, gradients, weights and buffers."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy
import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch.dispatch import disable_current_modes, disable_dynamo
from meshtrace.capture.sites import clean_name
from meshtrace.worker.compiler import forcing
from meshtrace.worker.step import Step, named_leaves, output_leaves, run_backward, seed
from meshtrace.worker.verifying.tasks import Kind, Quantity
from meshtrace.worker.workloads import StepWorkload


@dataclass
class Results:
    values: dict[Quantity, object] = field(default_factory=dict)
    #: Copies of weights and buffers from before the step.
    before: dict[Quantity, torch.Tensor] = field(default_factory=dict)

    def has_changed(self, quantity: Quantity) -> bool:
        now, before = self.values[quantity], self.before.get(quantity)
        return before is not None and not (isinstance(now, torch.Tensor) and _same(now, before))


def run_step(
    step: Step,
    program: StepWorkload,
    backend: str | None,
    *,
    random_gradients: bool,
    is_reference: bool,
) -> Results:
    """With no backend, even the program's own torch.compile calls run eagerly."""
    step.require_values()
    watched = differentiable(step)
    for tensor in watched.values():
        if not tensor.is_leaf:
            tensor.retain_grad()
    results = Results()
    # A copy of the weights is needed only once, and would double each rank's memory.
    kept = (each for each in _state(step).items() if is_reference or each[0].kind == "buffer")
    results.before = {quantity: _copy(tensor) for quantity, tensor in kept}
    run = step.compiled(program, backend)
    seed()
    with (
        torch.compiler.set_stance("default" if backend else "force_eager"),
        forcing(backend) if backend and program.compile == "manual" else nullcontext(),
        _noting_gradients(step, results.values),
    ):
        outputs = run()
        if program.backward and not program.is_for_inference:
            run_backward(outputs, _random_gradient if random_gradients else torch.ones_like)
    taken, results.values = results.values, {}
    results.values |= {Quantity("output", name): value for name, value in output_leaves(outputs)}
    if not program.is_for_inference:
        results.values |= taken
        # FSDP swaps its parameters while it runs, and may not have swapped them all back.
        now = differentiable(step)
        for name, tensor in watched.items():
            gradient = now.get(name, tensor).grad if tensor.grad is None else tensor.grad
            results.values[Quantity("gradient", name)] = gradient
        results.values |= _state(step)
    return results


def differentiable(step: Step) -> dict[str, torch.Tensor]:
    """Inputs, parameters and captured tensors that take a gradient, by name."""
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
    state = {
        Quantity("weight", name): tensor
        for name, tensor in differentiable(step).items()
        if tensor.is_leaf
    }
    for prefix, root in step.modules().items():
        state |= {Quantity("buffer", clean_name(n)): b for n, b in root.named_buffers(prefix)}
    return state


#: A weight of an optimizer, and a copy of the gradient that it was updated with.
Taken = tuple[torch.Tensor, torch.Tensor | None]


@contextmanager
def gradients_at_optimizers(note: Callable[[list[Taken]], None]) -> Iterator[None]:
    """An optimizer's step is usually followed by ``zero_grad``, which leaves nothing to compare."""
    #: The gradients of each step under way. An optimizer may hand its work to an inner one.
    under_way: list[list[Taken]] = []

    @disable_dynamo
    def before(optimizer: Optimizer, *_: object) -> None:
        weights = (each for group in optimizer.param_groups for each in group["params"])
        under_way.append([(w, None if w.grad is None else _copy(w.grad)) for w in weights])

    def final(weight: torch.Tensor, gradient: torch.Tensor | None) -> Taken:
        """An optimizer may itself reduce the gradients, or get them from a closure."""
        if weight.grad is not None and (gradient is None or not _same(weight.grad, gradient)):
            with disable_current_modes():
                gradient = _copy(weight.grad) if _local(weight.grad).any() else gradient
        return weight, gradient

    @disable_dynamo
    def after(*_: object) -> None:
        taken = under_way.pop()
        if not under_way:
            note([final(*each) for each in taken])

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def _noting_gradients(step: Step, found: dict[Quantity, object]) -> AbstractContextManager[None]:
    steps: Counter[str] = Counter()
    own = set(differentiable(step))

    def note(taken: list[Taken]) -> None:
        names = {id(tensor): name for name, tensor in step.tensors().items()}
        names |= {id(tensor): name for name, tensor in differentiable(step).items()}
        for weight, gradient in taken:
            if (name := names.get(id(weight))) is not None:
                steps[name] += 1
                kind: Kind = (
                    "gradient" if weight.requires_grad or name in own else "master gradient"
                )
                found[Quantity(kind, name, steps[name])] = gradient

    return gradients_at_optimizers(note)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach().to_dense()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Not through DTensor's rules, by which even a clone may communicate."""
    with disable_current_modes(), torch.no_grad():
        local = _local(tensor).clone()
        return (
            DTensor(local, tensor._spec, requires_grad=False)
            if isinstance(tensor, DTensor)
            else local
        )


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    with disable_current_modes():
        a, b = _local(a), _local(b)
        return (
            a.shape == b.shape
            and a.dtype == b.dtype
            and bool(((a == b) | ((a != a) & (b != b))).all())
        )


def _random_gradient(output: torch.Tensor) -> torch.Tensor:
    """All ones would hide shards in the wrong order, and any error before a softmax."""
    values = torch.rand(output.shape, generator=torch.Generator().manual_seed(0))
    whole = values.add(0.5).to(output.dtype)
    if not isinstance(output, DTensor):
        return whole
    placements = [Replicate() if each.is_partial() else each for each in output.placements]
    return distribute_tensor(whole, output.device_mesh, placements, src_data_rank=None)


def plain(value: object) -> object:
    """A value in a form that another process can load, or NotImplemented if it has none."""
    if isinstance(value, numpy.ndarray | numpy.number) and value.dtype.kind in "biufc":
        return torch.as_tensor(value)
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, bool | int | float | str | None) else NotImplemented
    return plain_tensor(value)


def plain_tensor(value: torch.Tensor) -> torch.Tensor:
    value = value.full_tensor() if isinstance(value, DTensor) else value
    value = value.wait() if hasattr(value, "wait") else value
    return value.detach().to_dense().clone()
