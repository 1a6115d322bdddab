"""The kernels that only GPUs have. On fake tensors their shapes are all that is needed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType, SimpleNamespace

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import ATTENTION, EFFICIENT_ATTENTION, FLASH_ATTENTION
from meshtrace._torch.kernels import overriding_composite
from meshtrace._torch.patching import after_import

_MAX_FLASH_WIDTH = 256


def _attention(
    stock: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Run the fused kernel that a GPU would choose.

    DTensor and context parallelism know only those.
    """
    backends, width = torch.backends.cuda, query.size(-1)
    is_fusable = query.dim() == 4 and query.dtype is key.dtype is value.dtype is not torch.float64
    has_flash = (
        backends.flash_sdp_enabled()
        and query.dtype in (torch.float16, torch.bfloat16)
        and mask is None
        and width == value.size(-1) <= _MAX_FLASH_WIDTH
    )
    if is_fusable and has_flash:
        return FLASH_ATTENTION(query, key, value, dropout, is_causal, scale=scale)[0]
    has_other = backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled()
    if not (is_fusable and has_other and query.size(1) == key.size(1)):
        return stock(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
        mask = mask.expand(*query.shape[:3], key.size(2))
    return EFFICIENT_ATTENTION(query, key, value, mask, True, dropout, is_causal, scale=scale)[0]


def _without_kernels(versions: dict[str, object]) -> dict[str, object]:
    """Each entry registers its kernels, and gives a handle that removes them."""
    return dict.fromkeys(versions, lambda: SimpleNamespace(remove=lambda: None))


def _flex_on_any_device(module: ModuleType) -> AbstractContextManager[None]:
    return patches.FLEX_BACKWARD.applied(lambda _: lambda query, key, value: None)


def flex_attention_backward() -> AbstractContextManager[None]:
    return after_import("torch.nn.attention.flex_attention", _flex_on_any_device)


@contextmanager
def fused_attention() -> Iterator[None]:
    if not patches.FUSED_ATTENTION.is_wanted():
        yield
        return
    with (
        overriding_composite(ATTENTION, _attention),
        patches.FUSED_ATTENTION.applied_at("_FLASH_ATTENTION_IMPLS", _without_kernels),
    ):
        yield
