"""Fused attention as flash-attn and xformers define it: one op, which keeps no scores.

Tensors are ``[batch, length, heads, width]``. Packed sequences are one batch, with their offsets.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? slopes, Tensor? starts_q, "
    "Tensor? starts_k, Tensor? seed, SymInt longest, float scale, SymInt left, SymInt right, "
    "bool from_the_end, float cap, float dropout"
)


def _pieces(starts_q: Tensor | None, starts_k: Tensor | None) -> Iterator[tuple[slice, slice]]:
    if starts_q is None or starts_k is None:
        yield slice(None), slice(None)
        return
    queries, keys = starts_q.tolist(), starts_k.tolist()
    for n in range(len(queries) - 1):
        if queries[n] < queries[n + 1]:
            yield slice(*queries[n : n + 2]), slice(*keys[n : n + 2])


class _Piece:
    """One sequence of each batch, with its heads first and in single precision."""

    def __init__(self, rows: slice, columns: slice, given: Sequence[Any]) -> None:
        q, k, v, bias, slopes, _, _, seed, _, scale, left, right, from_the_end, cap, dropout = given
        self.groups, self.scale = q.size(2) // k.size(2), scale
        self.q = q[:, rows].transpose(1, 2).float()
        self.k, self.v = (
            each[:, columns].transpose(1, 2).float().repeat_interleave(self.groups, 1)
            for each in (k, v)
        )
        scores, self.slope = self.q @ self.k.mT * scale, 1.0
        if cap:
            scores = (scores / cap).tanh()
            scores, self.slope = scores * cap, 1 - scores.square()
        height, width = scores.shape[-2:]
        ahead = (
            torch.arange(width, device=q.device) - torch.arange(height, device=q.device)[:, None]
        )
        ahead = ahead - (width - height) * from_the_end
        if slopes is not None:
            scores = scores - slopes[..., None, None] * ahead.abs()
        is_hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
        self.scores = (scores if bias is None else scores + bias).masked_fill(is_hidden, -math.inf)
        self.kept: Tensor | float = 1.0
        if dropout:
            generator = torch.Generator(q.device).manual_seed(int(seed) + (rows.start or 0))
            draws = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator)
            self.kept = draws / (1 - dropout)

    def shares(self, total: Tensor) -> Tensor:
        """Return the softmax. A row that sees nothing gets zeros."""
        return (self.scores - total.masked_fill(total.isinf(), 0)[..., None]).exp()


def _results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, length, heads = q.shape[:3]
    out = q.new_zeros(batch, length, heads, v.size(3))
    return out, q.new_zeros(batch, heads, length, dtype=torch.float32)


def _forward(*given: Any) -> tuple[Tensor, Tensor]:
    out, total = _results(*given)
    for rows, columns in _pieces(*given[5:7]):
        piece = _Piece(rows, columns, given)
        total[..., rows] = piece.scores.logsumexp(-1)
        out[:, rows] = (piece.shares(total[..., rows]) * piece.kept @ piece.v).transpose(1, 2)
    return out, total


def _gradients(gradient: Tensor, out: Tensor, total: Tensor, *given: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_zeros(each.shape) for each in given[:3])


def _backward(gradient: Tensor, out: Tensor, total: Tensor, *given: Any) -> tuple[Tensor, ...]:
    """It goes by the output and the logsumexp that it is given, which ring attention relies on."""
    of_q, of_k, of_v = _gradients(gradient, out, total, *given)
    for rows, columns in _pieces(*given[5:7]):
        piece = _Piece(rows, columns, given)
        upstream, own = (each[:, rows].transpose(1, 2).float() for each in (gradient, out))
        shares = piece.shares(total[..., rows])
        of_shares = upstream @ piece.v.mT * piece.kept - (upstream * own).sum(-1, keepdim=True)
        of_scores = shares * of_shares * piece.slope * piece.scale
        of_q[:, rows] = (of_scores @ piece.k).transpose(1, 2)
        for target, value in (
            (of_k, of_scores.mT @ piece.q),
            (of_v, (shares * piece.kept).mT @ upstream),
        ):
            target[:, columns] = value.unflatten(1, (-1, piece.groups)).sum(2).transpose(1, 2)
    return of_q, of_k, of_v


def _define(name: str, schema: str, kernel: Any, shapes: Any, flops: float) -> Any:
    op = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    op.register_fake(shapes)
    namespace, _, own = name.partition("::")

    @register_flop_formula(getattr(getattr(torch.ops, namespace), own))
    def count(*given: Any, **_: object) -> int:
        q, _k, v, *_others, longest, _scale, left, right, _, _, _ = given[-15:]
        seen = longest / (2 if right == 0 else 1)
        seen = min(seen, left + 1 + max(right, 0)) if left >= 0 and right >= 0 else seen
        return int(flops * 2 * math.prod(q[:3]) * seen * (q[3] + v[3]))

    return op


BACKWARD = _define(
    "meshtrace_kernels::attention_backward",
    f"(Tensor gradient, Tensor out, Tensor total, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _gradients,
    2.5,
)


def forward_op(name: str) -> Any:
    """Define the forward under this name. A policy of checkpointing may ask for it by that."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:8])
        ctx.others = inputs[8:]

    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *BACKWARD(gradient, *ctx.saved_tensors, *ctx.others), *[None] * 12

    op = _define(name, f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _results, 1)
    op.register_autograd(backward, setup_context=keep)
    return op


FORWARD = forward_op("meshtrace_kernels::attention")


def arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] = (-1, -1),
    starts: Sequence[Tensor | None] = (None, None),
    longest: int | None = None,
    bias: Tensor | None = None,
    slopes: Tensor | None = None,
    from_the_end: bool = True,
    cap: float = 0.0,
    dropout: float = 0.0,
) -> tuple[Any, ...]:
    """Return the op's arguments. With ``from_the_end``, a mask is aligned at the last key."""
    if q.size(2) % k.size(2):
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")
    seed = torch.randint(1 << 62, (), device=q.device) if dropout else None
    scale = q.size(3) ** -0.5 if scale is None else float(scale)
    left, right = window[0], 0 if causal else window[1]
    sizes = (k.size(1) if longest is None else longest, scale, left, right)
    return q, k, v, bias, slopes, *starts, seed, *sizes, from_the_end, float(cap), float(dropout)
