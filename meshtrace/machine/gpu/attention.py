"""Attention on DTensors, for which torch has rules only with the GPU's kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.distributed.tensor import DTensor, Replicate

from meshtrace._torch import patches
from meshtrace._torch.dispatch import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    MATH_ATTENTION,
    OpOverload,
)
from meshtrace._torch.dtensor import (
    ShardingPlaceholder,
    forget_decisions,
    propagator,
    register_single_dim_strategy,
)
from meshtrace._torch.kernels import overriding_composite
from meshtrace._torch.modes import Args, Kwargs


def _attention_rows(outputs: int, activations: int) -> Callable[..., list[list[object]]]:
    """Return a rule that shards attention by batch or by head, as the GPU kernels' do.

    A mask may be broadcast.
    """

    def rows(op: OpOverload, args: Args, kwargs: Kwargs) -> list[list[object]]:
        masks = [kwargs["attn_mask"]] if kwargs.get("attn_mask") is not None else []
        return [
            [ShardingPlaceholder(dim)] * (outputs + activations)
            + [
                ShardingPlaceholder(dim) if len(m.shape) == 4 and m.shape[dim] > 1 else Replicate()
                for m in masks
            ]
            for dim in (1, 0)
        ]

    return rows


@contextmanager
def attention_rules() -> Iterator[None]:
    prop, shapes = propagator(), {CPU_ATTENTION: (2, 3), CPU_ATTENTION_BACKWARD: (3, 6)}
    known = {*prop.op_strategy_funcs, *prop.op_single_dim_strategy_funcs}
    added = [op for op in shapes if op not in known] if patches.CUDA_ATTENTION.is_wanted() else []
    for op in added:
        register_single_dim_strategy(op)(_attention_rows(*shapes[op]))
    try:
        yield
    finally:
        for op in added:
            del prop.op_single_dim_strategy_funcs[op]
        forget_decisions()


def causal_math_attention() -> AbstractContextManager[None]:
    """Give unfused attention a causal mask that is a DTensor.

    The unfused kernel makes its causal mask as a plain tensor, which a DTensor refuses.
    """

    def attention(
        stock: Callable[..., object],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *args: object,
        **kwargs: object,
    ) -> object:
        if is_causal and mask is None and isinstance(query, DTensor):
            sizes = (query.size(-2), key.size(-2))
            hidden = torch.full(sizes, -torch.inf, dtype=query.dtype, device=query.device).triu(1)
            mask, is_causal = DTensor.from_local(hidden, query.device_mesh), False
        return stock(query, key, value, mask, dropout, is_causal, *args, **kwargs)

    is_wanted = patches.CAUSAL_MASK.is_wanted()
    return overriding_composite(MATH_ATTENTION, attention) if is_wanted else nullcontext()
