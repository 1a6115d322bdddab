"""The gradients that optimizers take, copied before ``zero_grad`` drops them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshtrace._torch.dispatch import disable_current_modes, disable_dynamo
from meshtrace._torch.optimizers import weights_of
from meshtrace.verifying.parts import is_freed

#: A weight of an optimizer, and a copy of the gradient that it was updated with.
Taken = tuple[torch.Tensor, torch.Tensor | None]


@contextmanager
def gradients_at_optimizers(note: Callable[[list[Taken]], None]) -> Iterator[None]:
    """Call ``note`` after each step of an optimizer, with its weights and their gradients."""
    #: The gradients of each step under way. An optimizer may hand its work to an inner one.
    under_way: list[list[Taken]] = []

    @disable_dynamo
    def before(optimizer: Optimizer, *_: object) -> None:
        weights = weights_of(optimizer)
        under_way.append(
            [(w, None if (g := _gradient_of(w)) is None else _copy(g)) for w in weights]
        )

    def final(weight: torch.Tensor, gradient: torch.Tensor | None) -> Taken:
        """Return the gradient that an optimizer has used.

        An optimizer may itself reduce the gradients, or get them from a closure.
        """
        now = _gradient_of(weight)
        if now is not None and (gradient is None or not is_same(now, gradient)):
            with disable_current_modes():
                gradient = _copy(now) if _local(now).any() else gradient
        return weight, gradient

    @disable_dynamo
    def after(*_: object) -> None:
        taken = under_way.pop()
        if not under_way:
            note([final(*each) for each in taken])

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def out_of_reach(taken: list[Taken]) -> list[tuple[int, ...]]:
    """Return the shapes of the weights that an optimizer cannot train, since they have no memory.

    They have no names, since the model holds other tensors in their place.
    """
    lacking = (weight for weight, gradient in taken if gradient is None and weight.requires_grad)
    return [tuple(weight.shape) for weight in lacking if is_freed(weight)]


def _gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
    return None if weight.grad is None or is_freed(weight.grad) else weight.grad


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach().to_dense()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor without DTensor's rules, by which even a clone may communicate."""
    with disable_current_modes(), torch.no_grad():
        local = _local(tensor).clone()
        return (
            DTensor(local, tensor._spec, requires_grad=False)
            if isinstance(tensor, DTensor)
            else local
        )


def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    with disable_current_modes():
        a, b = _local(a), _local(b)
        return (
            a.shape == b.shape
            and a.dtype == b.dtype
            and bool(((a == b) | ((a != a) & (b != b))).all())
        )
