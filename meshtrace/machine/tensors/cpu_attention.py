"""Attention on DTensors that are on the CPU, for which torch has no fused kernel's rule."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.distributed.tensor import DTensor

from meshtrace._torch import patches
from meshtrace._torch.dispatch import MATH_ATTENTION
from meshtrace._torch.kernels import overriding_composite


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
