"""Making the backward of a program for inference raise, whether it is compiled or not."""

import functools
from typing import NoReturn

import torch
from torch import nn

from meshtrace._torch.compiler import TracingContext
from meshtrace._torch.dispatch import is_fake, local_part, pytree
from meshtrace.errors import RefusedOp


def refuse_backward(*_: object) -> NoReturn:
    raise RefusedOp(
        "this distributed program is for inference: nothing has checked that its gradients are "
        "right. Call it under torch.no_grad(), or train what meshtrace.export(..., training=True) "
        "gives, without lowering or decomposing it."
    )


@functools.cache
def prepare_refusals() -> torch.library.Library:
    """Define what compiled code needs. The cache keeps the library, and with it the op."""
    library = torch.library.Library("meshtrace", "FRAGMENT")
    library.define("refuse_backward(Tensor gradient) -> Tensor")
    library.impl("refuse_backward", refuse_backward, "CompositeExplicitAutograd")
    torch.library.register_fake("meshtrace::refuse_backward", lambda g: g.new_ones(()), lib=library)
    torch.compiler.allow_in_graph([_refusing_copy, refusing])
    return library


def _refused(gradient: torch.Tensor) -> torch.Tensor:
    # A compiler traces the backward even if it will never run, so there the refusal is an op.
    if is_fake(gradient) and TracingContext.try_get() is not None:
        return gradient * torch.ops.meshtrace.refuse_backward.default(local_part(gradient))
    refuse_backward()


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return _refused(gradient)


def _refusing_copy(tensor: torch.Tensor) -> torch.Tensor:
    return _NoBackward.apply(tensor)


def refusing(result: torch.Tensor) -> torch.Tensor:
    """The result of one of our ops, which must go on sharing its input's data."""
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(lambda given: (_refused(given[0]), *given[1:]))
    return result


def refuse_gradients(module: nn.Module, args: object, output: object) -> object:
    """A forward hook after which a backward raises."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: _refusing_copy(t) if t.requires_grad else t, output
    )
