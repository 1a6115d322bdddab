"""Which of attention's kernels a GPU takes.

torch's own answer needs a driver. These are its conditions for dense tensors, from
``aten/src/ATen/native/transformers/cuda/sdp_utils.cpp``. All that follows the choice is torch's.
"""

import os
from collections.abc import Callable, Container
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from meshtrace._torch.compiler import guard_or_false as holds
from meshtrace._torch.dispatch import attention_order, set_attention_order
from meshtrace._torch.version import torch_version
from meshtrace.machine.gpu.dtypes import HALVES
from meshtrace.machine.specs import Gpu

#: Anything with the attributes of ``torch.backends.cuda.SDPAParams``.
Call = Any

_WIDEST_FLASH, _WIDEST_CUDNN = 256, 128
#: From this torch on, every fused kernel takes groups of heads, and one head of keys for all.
_MORE_HEADS = (2, 14)


def prefer_as_on(gpu: Gpu) -> None:
    """On Hopper and Blackwell, cuDNN comes first."""
    if gpu.capability[0] in (9, 10) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        first = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        order = (*first, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
        set_attention_order([each.value for each in order])


def choose(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    call = SimpleNamespace(query=query, key=key, value=value, attn_mask=attn_mask)
    vars(call).update(dropout=dropout, is_causal=is_causal, enable_gqa=enable_gqa)
    for backend in attention_order():
        if backend in _CONDITIONS and _CONDITIONS[backend](call):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def can_use_flash(call: Call) -> bool:
    query, key, value = call.query, call.key, call.value
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and _is_fusable(call, HALVES, takes_groups=True)
        and call.attn_mask is None
        and holds(query.size(3) == key.size(3))
        and holds(query.size(3) == value.size(3))
        and holds(query.size(3) <= _WIDEST_FLASH)
        and (not call.is_causal or holds(query.size(2) == key.size(2)))
    )


def can_use_efficient(call: Call) -> bool:
    takes_groups = torch_version() >= _MORE_HEADS
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and _is_fusable(call, (*HALVES, torch.float32), takes_groups=takes_groups)
        and holds(call.query.size(3) == call.key.size(3))
        and _has_widths_of(call, 16 // call.query.itemsize)
    )


def can_use_cudnn(call: Call) -> bool:
    query, key, value = call.query, call.key, call.value
    is_strict = torch.are_deterministic_algorithms_enabled()
    if is_strict and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    if not (torch.backends.cuda.cudnn_sdp_enabled() and _is_fusable(call, HALVES, True)):
        return False
    is_latent = holds(query.size(3) == 192) and holds(value.size(3) == _WIDEST_CUDNN)
    return (
        all(holds(each.size(3) <= _WIDEST_CUDNN) for each in (query, value))
        or (is_latent and torch.cuda.get_device_capability()[0] in (9, 10))
    ) and (
        _has_widths_of(call, 8)
        and holds(key.size(2) != 1)
        and (call.dropout * 16).is_integer()
        and (not call.dropout or holds(query.size(2) != 1))
        and (call.attn_mask is None or _is_plain_mask(call))
    )


def _is_fusable(call: Call, dtypes: Container[torch.dtype], takes_groups: bool) -> bool:
    """Return whether the conditions hold that all fused kernels share."""
    query, key, value = tensors = call.query, call.key, call.value
    if not all(each.is_cuda and each.dim() == 4 and each.dtype is query.dtype for each in tensors):
        return False
    if takes_groups and call.enable_gqa:
        heads_fit = holds(query.size(1) % key.size(1) == 0)
    else:
        is_shared = torch_version() >= _MORE_HEADS and holds(key.size(1) == 1)
        heads_fit = is_shared or holds(query.size(1) == key.size(1))
    masks = [] if call.attn_mask is None else [call.attn_mask]
    return (
        query.dtype in dtypes
        and heads_fit
        and holds(key.size(1) == value.size(1))
        and all(holds(each.size(0) == query.size(0)) for each in tensors)
        and not any(holds(each.size(2) == 0) for each in tensors)
        and all(holds(each.stride(-1) == 1) for each in (*tensors, *masks) if each.dim())
    )


def _has_widths_of(call: Call, multiple: int) -> bool:
    return all(holds(each.size(3) % multiple == 0) for each in (call.query, call.value))


def _is_plain_mask(call: Call) -> bool:
    mask, sizes = call.attn_mask, (*call.query.shape[:3], call.key.size(2))
    fits = zip(reversed(mask.shape), reversed(sizes), strict=False)
    return (
        not mask.requires_grad
        and mask.dim() in (2, 4)
        and all(holds(own == size) or holds(own == 1) for own, size in fits)
    )


_CONDITIONS: dict[int, Callable[[Call], bool]] = {
    SDPBackend.FLASH_ATTENTION.value: can_use_flash,
    SDPBackend.EFFICIENT_ATTENTION.value: can_use_efficient,
    SDPBackend.CUDNN_ATTENTION.value: can_use_cudnn,
    SDPBackend.MATH.value: lambda call: torch.backends.cuda.math_sdp_enabled(),
}
