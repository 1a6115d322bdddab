"""xformers' attention and its masks, and a profiler that records nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from meshtrace.machine.packages.stand_ins.attention import arguments, forward_op

_FORWARD = forward_op("xformers_flash::flash_fwd")


@dataclass
class AttentionBias:
    causal: bool = False
    from_the_end: bool = False
    window: tuple[int, int] = (-1, -1)
    #: For packed sequences: the lengths of the queries, and those of the keys.
    lengths: Sequence[Sequence[int]] = ()

    def to(self, *args: object, **kwargs: object) -> Self:
        return self


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: object = None) -> None:
        super().__init__(causal=True)


class LowerTriangularFromBottomRightMask(AttentionBias):
    def __init__(self) -> None:
        super().__init__(causal=True, from_the_end=True)

    def make_local_attention(self, window_size: int) -> AttentionBias:
        return AttentionBias(True, True, (window_size - 1, 0))


class LocalAttentionFromBottomRightMask(AttentionBias):
    def __init__(self, window_left: int, window_right: int) -> None:
        super().__init__(from_the_end=True, window=(window_left, window_right))


class BlockDiagonalMask(AttentionBias):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, **_: object
    ) -> Self:
        causal = issubclass(cls, BlockDiagonalCausalMask)
        return cls(causal, lengths=(list(q_seqlen), list(kv_seqlen or q_seqlen)))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        mask = cls.from_seqlens([each.size(1) for each in tensors for _ in range(len(each))])
        mask._batch_sizes = [len(each) for each in tensors]
        return mask, torch.cat([each.flatten(0, 1) for each in tensors])[None]

    def split(self, tensor: Tensor) -> list[Tensor]:
        batches, lengths = self._batch_sizes or [1] * len(self.lengths[0]), iter(self.lengths[0])
        parts = tensor[0].split([sum(itertools.islice(lengths, count)) for count in batches])
        return [part.unflatten(0, (count, -1)) for part, count in zip(parts, batches, strict=True)]

    def make_causal(self) -> Self:
        return replace(self, causal=True)

    def make_causal_from_bottomright(self) -> Self:
        return replace(self, causal=True, from_the_end=True)

    def make_local_attention(self, window_size: int) -> Self:
        return replace(self, causal=True, window=(window_size - 1, 0))


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    **_: object,
) -> Tensor:
    shape = (*query.shape[:-1], value.size(-1))
    # It takes tensors without heads, and with groups of heads.
    tensors = [t.unsqueeze(2) if t.dim() == 3 else t.flatten(2, -2) for t in (query, key, value)]
    options: dict[str, Any] = {"scale": scale, "dropout": p}
    if isinstance(attn_bias, Tensor):
        options["bias"] = attn_bias.unsqueeze(1) if query.dim() == 3 else attn_bias.flatten(1, -3)
    elif attn_bias is not None:
        options |= {name: getattr(attn_bias, name) for name in ("causal", "from_the_end", "window")}
        if attn_bias.lengths:
            starts = ([0, *itertools.accumulate(each)] for each in attn_bias.lengths)
            options["starts"] = [torch.tensor(each, device=query.device) for each in starts]
            options["longest"] = max(attn_bias.lengths[1])
    return _FORWARD(*arguments(*tensors, **options))[0].view(shape)


class _Profiler:
    ACTIVITIES = ()

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def step(self) -> None:
        pass


_MASKS = {
    each.__name__: each
    for each in (
        *(AttentionBias, LowerTriangularMask, LowerTriangularFromBottomRightMask),
        *(LocalAttentionFromBottomRightMask, BlockDiagonalMask, BlockDiagonalCausalMask),
    )
}
#: A caller may choose a kernel by these. All are one here.
_CHOICES = [f"MemoryEfficientAttention{each}Op" for each in ("FlashAttention", "Cutlass", "")]
_ATTENTION = {
    **_MASKS,
    **dict.fromkeys(_CHOICES),
    "memory_efficient_attention": memory_efficient_attention,
}
_PROFILERS = ("profile", "PyTorchProfiler", "MemSnapshotsProfiler", "NsightProfiler")
_KERNEL = SimpleNamespace(OPERATOR=torch.ops.xformers_flash.flash_fwd)
MODULES = {
    "xformers.ops": {**_ATTENTION, "unbind": torch.unbind},
    "xformers.ops.fmha": _ATTENTION,
    "xformers.ops.fmha.attn_bias": _MASKS,
    "xformers.ops.fmha.flash": {"FwOp": _KERNEL, "BwOp": _KERNEL},
    "xformers.profiler": {**dict.fromkeys(_PROFILERS, _Profiler), "step": lambda: None},
}
