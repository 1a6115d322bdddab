"""Make torch decide as it would on GPUs, while the tensors stay on the CPU.

Fake CUDA tensors with gradients abort the CPU build of torch, so the places where DTensor looks
at the device are changed instead. docs/tracing.md lists what can still differ.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.overrides import TorchFunctionMode

from meshtrace._torch import patches
from meshtrace._torch.c10d import axis_group_name
from meshtrace._torch.dispatch import OpOverload, allow_cuda_devices
from meshtrace._torch.dtensor import (
    SHARD_DIM_ALL_TO_ALL,
    ShardingPlaceholder,
    forget_decisions,
    propagator,
    register_single_dim_strategy,
)
from meshtrace._torch.modes import Args, Kwargs
from meshtrace._torch.patching import together

#: DTensor prices an axis that stays within one host lower, which can change its plan.
GPUS_PER_HOST = 8


def _all_to_all(
    tensor: torch.Tensor, gather_dim: int, shard_dim: int, mesh: DeviceMesh, axis: int
) -> torch.Tensor:
    return SHARD_DIM_ALL_TO_ALL(tensor, gather_dim, shard_dim, axis_group_name(mesh, axis))


def _on_cpu(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(mesh: DeviceMesh, device_type: str, *args: object, **kwargs: object) -> None:
        original(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return __init__


def meshes_on_cpu() -> AbstractContextManager[None]:
    """For libraries that make their own mesh, and assume "cuda"."""
    return patches.CUDA_NAMES.applied_at("__init__", _on_cpu)


class BuildingOnCpu(TorchFunctionMode):
    """Copies to "cuda" fail before the dispatcher on the CPU build. Dynamo would trace this mode,
    so it is on for the builder alone.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        def on_cpu(value: object) -> object:
            is_gpu = (
                isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
            )
            return "cpu" if is_gpu else value

        if func is torch.Tensor.cuda:
            return args[0]
        return func(*map(on_cpu, args), **{k: on_cpu(v) for k, v in (kwargs or {}).items()})


def _attention_rows(outputs: int, activations: int) -> Callable[..., list[list[object]]]:
    """By batch or by head, as the GPU kernels' rules have it. A mask may be broadcast."""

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
def _attention_rules() -> Iterator[None]:
    aten, prop = torch.ops.aten, propagator()
    shapes = {
        aten._scaled_dot_product_flash_attention_for_cpu.default: (2, 3),
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (3, 6),
    }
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


@contextmanager
def as_cuda() -> Iterator[None]:
    with together(
        patches.CUDA_ALL_TO_ALL.applied(lambda _: _all_to_all),
        patches.CUDA_HOSTS.applied(lambda _: lambda _: GPUS_PER_HOST),
        # With these, device="cuda" reaches the dispatcher, where it is turned into the CPU.
        patches.CUDA_NAMES.applied_at("_lazy_init", lambda _: lambda: None),
        meshes_on_cpu(),
        _attention_rules(),
    ):
        allow_cuda_devices()
        yield
