"""The values that are made up for what a blank tensor would hold. All ranks make up the same."""

import contextlib
import math
from typing import Literal

import torch

from meshtrace._torch.comm_ops import bind
from meshtrace._torch.dispatch import OpOverload, tree_map_only
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.machine.tensors import orders

aten = torch.ops.aten
#: Ops whose integer result picks among the entries along one dimension.
_CHOOSING = {
    *(aten.topk, aten.sort, aten.argsort, aten.argmax, aten.argmin, aten.max, aten.min),
    *(aten.multinomial, aten.kthvalue, aten.median, aten.nanmedian, aten.mode),
}
_ALL_TRUE = "_meshtrace_all_true"
_OF_FINITENESS = (aten.isnan, aten.isinf, aten.isposinf, aten.isneginf)


def stand_in(like: torch.Tensor) -> torch.Tensor:
    """Return the values that stand in for a tensor's.

    Floats are 1, which is safe to divide by, and integers 0, which is safe to index with.

    It takes no memory, since all its elements are one. Only a shuffle has values of its own.
    """
    if orders.is_shuffled(like):
        return orders.values_of(like)
    is_float = like.dtype.is_floating_point or like.dtype.is_complex
    is_true = like.dtype is torch.bool and hasattr(like.untyped_storage(), _ALL_TRUE)
    device = "cpu" if like.is_meta else like.device
    value = torch.full((), int(is_float or is_true), dtype=like.dtype, device=device)
    return value.expand(like.shape)


def operand_of(op: OpOverload, like: torch.Tensor) -> torch.Tensor:
    """Return the stand-in for an op to run on. A solver would refuse a matrix of ones."""
    if not (op._opname.startswith("linalg_") and like.dim() > 1):
        return stand_in(like)
    return torch.eye(*like.shape[-2:], dtype=like.dtype, device=like.device).expand(like.shape)


def note_truth(mask: torch.Tensor, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Let a large mask stand for what its op makes of the stand-ins, as a small one does."""

    def one_of(tensor: torch.Tensor) -> torch.Tensor:
        return stand_in(tensor.as_strided((), ())).cpu()

    with contextlib.suppress(RuntimeError):
        if op(*tree_map_only(torch.Tensor, one_of, args), **kwargs):
            setattr(mask.untyped_storage(), _ALL_TRUE, True)


def use(tensor: torch.Tensor) -> None:
    """Run an op on a tensor that Python reads or saves, so that observers see it used."""
    if tensor.layout is torch.strided and not tensor.is_quantized:
        tensor.detach().as_strided((0,), (1,)) * 1


def is_choice(op: OpOverload) -> bool:
    return op.overloadpacket in _CHOOSING


def balanced_choice(op: OpOverload, args: Args, kwargs: Kwargs, like: torch.Tensor) -> torch.Tensor:
    """Return indices that pick each entry equally often, and none twice in a row of the result."""
    bound, scores = bind(op, args, kwargs), args[0]
    dim = bound.get("dim", -1 if op.overloadpacket is aten.multinomial else None)
    if dim is None or not scores.dim() or not like.numel():
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu")
    options = scores.shape[dim]
    picks = like.shape[dim] if like.dim() == scores.dim() else 1
    rows = torch.arange(like.numel() // picks, device="cpu").unsqueeze(1)
    # A whole order is turned by one from row to row, so that its first few are balanced too.
    indices = (
        rows * (1 if picks == options else picks) + torch.arange(picks, device="cpu")
    ) % options
    if like.dim() < scores.dim():
        return indices.reshape(like.shape).to(like.dtype)
    moved = indices.reshape(like.movedim(dim, -1).shape).movedim(-1, dim)
    return moved.to(like.dtype).contiguous()


def kind_of_test(op: OpOverload, args: Args) -> Literal["finite", "sign"] | None:
    """Return whether an op tests for NaN or infinity, or for a number below zero.

    ``isfinite`` and ``isinf`` may arrive as comparisons with itself and with infinity. A test of
    the sign that is joined with one of these looks for a marker of the same, such as a norm of -1.
    """
    if op.overloadpacket in (aten.eq, aten.ne):
        is_test = args[0] is args[1] or (isinstance(args[1], float) and math.isinf(args[1]))
        return "finite" if is_test else None
    if op is aten.lt.Scalar and args[1] == 0:
        return "sign"
    return "finite" if op.overloadpacket in _OF_FINITENESS else None
