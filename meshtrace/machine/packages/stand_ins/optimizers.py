"""The optimizers' kernels of apex and DeepSpeed. DeepSpeed compiles its own, under these names.

Each works in place and makes no temporary, so Adam's update is one op.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Lists = Sequence[Sequence[Tensor]]


@torch.library.custom_op("meshtrace_kernels::adam", mutates_args=("weight", "mean", "variance"))
def _adam(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    numbers: list[float],
    is_decoupled: bool,
) -> None:
    rate, first, second, eps, decay, step, scale = numbers
    wide, gradient = weight.float(), gradient.float().view_as(weight) * scale
    gradient = gradient if is_decoupled else gradient + decay * wide
    mean.copy_(mean.float().lerp(gradient, 1 - first))
    variance.copy_(variance.float().lerp(gradient.square(), 1 - second))
    corrections = [1 - each**step if step else 1 for each in (first, second)]
    update = mean.float() / corrections[0] / ((variance.float() / corrections[1]).sqrt() + eps)
    weight.copy_(wide - rate * (update + decay * is_decoupled * wide))


_adam.register_fake(lambda *_: None)


def multi_tensor_adam(chunk: int, flag: Tensor, lists: Lists, *options: Any) -> None:
    rate, first, second, eps, step, is_decoupled, corrects_bias, decay = options
    numbers = [float(each) for each in (rate, first, second, eps, decay, step * corrects_bias, 1)]
    for gradient, weight, mean, variance in zip(*lists[:4], strict=True):
        _adam(weight.data, gradient.data, mean, variance, numbers, bool(is_decoupled))


def multi_tensor_l2norm(
    chunk: int, flag: Tensor, lists: Lists, each_too: bool = False
) -> tuple[Tensor, Tensor]:
    norms = torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in lists[0]])
    return torch.linalg.vector_norm(norms).view(1), norms if each_too else norms[:0]


def multi_tensor_scale(chunk: int, flag: Tensor, lists: Lists, scale: float) -> None:
    for source, target in zip(*lists, strict=True):
        target.data.copy_(source.data).mul_(scale)


#: For each of DeepSpeed's optimizers on the host, whether its weight decay is decoupled.
_decoupled: dict[int, bool] = {}


def _create_adam(number: int, *options: Any) -> None:
    _decoupled[number] = options[5]


def _adam_update(number: int, step: int, *options: Any) -> None:
    rate, first, second, eps, decay, corrects_bias, *tensors = options[:10]
    scale, copy = options[10] if options[10:] else 1, options[11] if options[11:] else None
    numbers = (rate, first, second, eps, decay, step * corrects_bias, scale)
    weight, gradient, mean, variance = tensors
    _adam(weight, gradient, mean, variance, list(map(float, numbers)), _decoupled[number])
    if copy is not None:
        copy.copy_(weight)


MODULES = {
    "fused_adam": {"multi_tensor_adam": multi_tensor_adam},
    "cpu_adam": {
        "create_adam": _create_adam,
        "destroy_adam": lambda number: None,
        **dict.fromkeys(
            ("adam_update", "adam_update_scaled", "adam_update_scaled_copy"), _adam_update
        ),
        **dict.fromkeys(("adam_copy_supported", "adam_grad_scale_supported"), lambda: True),
        "adam_block_numel": lambda: 1024,
    },
}
