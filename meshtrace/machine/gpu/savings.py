"""Where a GPU's kernels keep other tensors than the CPU's. Only an estimate needs these."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshtrace._torch import patches
from meshtrace._torch.dispatch import FUSED_RMS_NORM, disable_dynamo, fake_mode_is_on
from meshtrace._torch.kernels import filling_in, overriding_composite

aten = torch.ops.aten
Stock = Callable[..., torch.Tensor]


def _dropout(stock: Stock, x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Run dropout as a GPU does.

    The fused kernel keeps a mask of bytes, where the CPU keeps its noise.
    """
    return aten.native_dropout(x, p, True)[0] if train and 0 < p < 1 else stock(x, p, train)


def _rms_norm(
    stock: Stock,
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> torch.Tensor:
    """A compiler takes the fused kernel apart again, so it gets the parts."""
    if fake_mode_is_on() or (weight is not None and weight.dtype is not x.dtype):
        return stock(x, shape, weight, eps)
    return FUSED_RMS_NORM(x, shape, weight, eps)[0]


def _fused_rms_norm(x: torch.Tensor, shape: Sequence[int], *_: object) -> tuple[torch.Tensor, ...]:
    sizes = (*x.shape[: -len(shape)], *[1] * len(shape))
    return x.new_empty(x.shape), x.new_empty(sizes, dtype=torch.promote_types(x.dtype, torch.float))


def _with_foreach(optimizer: Optimizer, *_: object) -> None:
    """Make foreach an optimizer's default, as on GPUs.

    It then makes temporaries for all weights at once.
    """
    for group in optimizer.param_groups:
        has_choice = group.get("foreach", False) is None and not group.get("differentiable")
        if has_choice and not group.get("fused") and not torch.is_tensor(group.get("lr")):
            group["foreach"] = not isinstance(optimizer, torch.optim.Adafactor)


def foreach_optimizers() -> AbstractContextManager[object]:
    if not patches.GPU_SAVINGS.is_wanted():
        return nullcontext()
    return register_optimizer_step_pre_hook(disable_dynamo(_with_foreach))


@contextmanager
def gpu_savings() -> Iterator[None]:
    if not patches.GPU_SAVINGS.is_wanted():
        yield
        return
    with (
        # With a kernel of its own, autograd no longer takes the op apart.
        filling_in({"_fused_rms_norm": _fused_rms_norm}, ("CPU",)),
        overriding_composite(aten.rms_norm.default, _rms_norm),
        overriding_composite(aten.dropout.default, _dropout),
    ):
        yield
