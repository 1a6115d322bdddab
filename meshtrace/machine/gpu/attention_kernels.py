"""The values of the fused attention kernels: flash, memory-efficient and cuDNN's.

The backward goes by the output and the logsumexp that it is given, as theirs do. Context
parallelism relies on that, since it gives them those of the whole sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshtrace._torch.comm_ops import bind
from meshtrace._torch.dispatch import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    OpOverload,
    tree_map_only,
)
from meshtrace._torch.registration import op_named


@dataclass
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float
    seed: int

    @classmethod
    def of(cls, given: dict[str, Any], seed: int) -> "_Attention":
        query, scale = given["query"], given.get("scale")
        return cls(
            *(query, given["key"], given["value"], given.get("attn_bias")),
            *(given.get("dropout_p", 0.0), given.get("is_causal", False)),
            query.size(-1) ** -0.5 if scale is None else scale,
            seed,
        )

    @property
    def _suits_the_cpus_kernel(self) -> bool:
        """That kernel never holds all scores at once, but lacks what the other cases need."""
        return not self.dropout and self.bias is None and self.key.size(3) == self.value.size(3)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the output and the logsumexp."""
        if self._suits_the_cpus_kernel:
            tensors = (self.query, self.key, self.value)
            return CPU_ATTENTION(*tensors, 0.0, self.is_causal, scale=self.scale)
        scores = self._scores()
        total = scores.logsumexp(-1)
        return _shares(scores, total) * self._kept(scores) @ self._repeated(self.value), total

    def backward(self, gradient: Tensor, out: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the query, the key and the value, and any of the bias."""
        if self._suits_the_cpus_kernel:
            tensors = (gradient, self.query, self.key, self.value, out.contiguous(), total)
            return CPU_ATTENTION_BACKWARD(*tensors, 0.0, self.is_causal, scale=self.scale)
        gradient, scores = gradient.float(), self._scores()
        shares, kept = _shares(scores, total), self._kept(scores)
        of_shares = gradient @ self._repeated(self.value).mT * kept
        of_scores = shares * (of_shares - (gradient * out).sum(-1, keepdim=True))
        of_query = of_scores @ self._repeated(self.key) * self.scale
        of_key = of_scores.mT @ self.query.float() * self.scale
        shared = (of_key, (shares * kept).mT @ gradient)
        return of_query, *(t.unflatten(1, (self.key.size(1), -1)).sum(2) for t in shared), of_scores

    def _repeated(self, tensor: Tensor) -> Tensor:
        return tensor.float().repeat_interleave(self.query.size(1) // tensor.size(1), 1)

    def _scores(self) -> Tensor:
        scores = self.query.float() @ self._repeated(self.key).mT * self.scale
        if self.is_causal:
            scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        return scores if self.bias is None else scores + self.bias

    def _kept(self, scores: Tensor) -> Tensor | float:
        if self.dropout in (0, 1):
            return 1 - self.dropout
        generator, keep = torch.Generator().manual_seed(self.seed), 1 - self.dropout
        return scores.new_empty(scores.shape).bernoulli_(keep, generator=generator) / keep


def _shares(scores: Tensor, total: Tensor) -> Tensor:
    """Return the softmax. A row that is all masked gets zeros."""
    return (scores - total.masked_fill(total.isneginf(), 0).unsqueeze(-1)).exp()


def _results(op: OpOverload, *args: object, **kwargs: object) -> list[Any]:
    """Return zeros for an op's results, laid out as its meta kernel says."""
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    zeros = partial(torch.zeros_like, device="cpu")
    return list(tree_map_only(Tensor, zeros, op(*args, **kwargs)))


def _forward(
    name: str, seed_at: int, *args: object, generator: Any = None, **kwargs: object
) -> tuple[Any, ...]:
    op = op_named(name)
    seed = 0 if generator is None else generator.initial_seed()
    out, total = _Attention.of(bind(op, args, kwargs), seed).forward()
    results = _results(op, *args, **kwargs)
    results[0].copy_(out)
    if results[1] is not None and results[1].numel():
        results[1].flatten(2)[..., : total.size(2)] = total
    results[seed_at].view(-1).view(torch.int64)[0] = seed
    return tuple(results)


def _backward(name: str, *args: Any, **kwargs: object) -> tuple[Any, ...]:
    given = bind(op := op_named(name), args, kwargs)
    seed = int(given["philox_seed"].view(-1).view(torch.int64)[0]) if given["dropout_p"] else 0
    total = given["logsumexp"].flatten(2)[..., : given["query"].size(2)].contiguous()
    gradients = _Attention.of(given, seed).backward(args[0], given["out"], total)
    results = _results(op, *args, **kwargs)
    for result, gradient in zip(results, gradients, strict=False):
        if result is not None:
            result.copy_(gradient.sum_to_size(result.shape))
    return tuple(results)


KERNELS: dict[str, Callable[..., object]] = {}
# The number is the place among the results of the seed, which the backward is given.
for _kind, _seed_at in (("flash", 6), ("efficient", 2), ("cudnn", 6)):
    _name = f"_scaled_dot_product_{_kind}_attention"
    KERNELS[_name] = partial(_forward, f"aten::{_name}", _seed_at)
    KERNELS[f"{_name}_backward"] = partial(_backward, f"aten::{_name}_backward")
