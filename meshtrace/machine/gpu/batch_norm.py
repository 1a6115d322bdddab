"""The five kernels of SyncBatchNorm, which torch has for GPUs only."""

from collections.abc import Callable

import torch
from torch import Tensor


def _rows(tensor: Tensor) -> Tensor:
    """Return a tensor with its channels last, so that a value for each channel broadcasts."""
    return tensor.movedim(1, -1).to(torch.promote_types(tensor.dtype, torch.float32))


def _like(input: Tensor, rows: Tensor) -> Tensor:
    return torch.empty_like(input).copy_(rows.movedim(-1, 1))


def _total(rows: Tensor) -> Tensor:
    return rows.flatten(0, -2).sum(0)


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_rows(input).flatten(0, -2), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def _gathered_stats(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = _total(shares * means)
    variance = _total(shares * (invstds.pow(-2) - eps + (means - mean) ** 2))
    for running, now in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(now.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalised(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    _: float,
) -> Tensor:
    rows = (_rows(input) - mean) * invstd * (1 if weight is None else weight)
    return _like(input, rows if bias is None else rows + bias)


def _gradient_sums(
    gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *_: object
) -> tuple[Tensor, ...]:
    plain, weighted = _total(_rows(gradient)), _total(_rows(gradient) * (_rows(input) - mean))
    return plain, weighted, weighted * invstd, plain.clone()


def _input_gradient(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    weighted: Tensor,
    counts: Tensor,
) -> Tensor:
    shared = (plain + (_rows(input) - mean) * invstd**2 * weighted) / counts.sum()
    return _like(input, (_rows(gradient) - shared) * invstd * (1 if weight is None else weight))


KERNELS: dict[str, Callable[..., object]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gathered_stats,
    "batch_norm_elemt": _normalised,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _input_gradient,
}
