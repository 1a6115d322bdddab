"""Make torch decide as it would on GPUs, while the tensors stay on the CPU.

Fake CUDA tensors with gradients abort the CPU build of torch, so the places where DTensor looks
at the device are changed instead. docs/tracing.md lists what can still differ.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed import device_mesh
from torch.distributed.tensor import placement_types
from torch.overrides import TorchFunctionMode

from meshtrace._compat.patching import is_skipped, patch, together
from meshtrace._compat.sharding_prop import forget_decisions, propagator

#: DTensor prices an axis that stays within one host lower, which can change its plan.
GPUS_PER_HOST = 8


def _all_to_all(tensor: torch.Tensor, gather_dim: int, shard_dim: int, mesh: Any, axis: int) -> Any:
    group = funcol._resolve_group_name((mesh, axis))
    return torch.ops._dtensor.shard_dim_alltoall(tensor, gather_dim, shard_dim, group)


def _on_cpu(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return __init__


def meshes_on_cpu() -> AbstractContextManager[None]:
    """For libraries that make their own mesh, and assume "cuda"."""
    return patch("cuda-names", device_mesh.DeviceMesh, "__init__", _on_cpu)


class BuildingOnCpu(TorchFunctionMode):
    """Copies to "cuda" fail before the dispatcher on the CPU build. Dynamo would trace this mode,
    so it is on for the builder alone.
    """

    @classmethod
    def around(cls, builder: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def build(mesh: Any) -> Any:
            with cls():
                return builder(mesh)

        return build

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def on_cpu(value: Any) -> Any:
            is_gpu = (
                isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
            )
            return "cpu" if is_gpu else value

        if func is torch.Tensor.cuda:
            return args[0]
        return func(*map(on_cpu, args), **{k: on_cpu(v) for k, v in (kwargs or {}).items()})


def _attention_rows(outputs: int, activations: int) -> Callable[..., list[list[Any]]]:
    """By batch or by head, as the GPU kernels' rules have it. A mask may be broadcast."""
    from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder as Sharded

    def rows(op: Any, args: Any, kwargs: dict[str, Any]) -> list[list[Any]]:
        masks = [kwargs["attn_mask"]] if kwargs.get("attn_mask") is not None else []
        return [
            [Sharded(dim)] * (outputs + activations)
            + [
                Sharded(dim)
                if len(m.shape) == 4 and m.shape[dim] > 1
                else placement_types.Replicate()
                for m in masks
            ]
            for dim in (1, 0)
        ]

    return rows


@contextmanager
def _attention_rules() -> Iterator[None]:
    from torch.distributed.tensor._ops.single_dim_strategy import register_single_dim_strategy

    aten, prop = torch.ops.aten, propagator()
    shapes = {
        aten._scaled_dot_product_flash_attention_for_cpu.default: (2, 3),
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (3, 6),
    }
    known = {*prop.op_strategy_funcs, *prop.op_single_dim_strategy_funcs}
    added = [] if is_skipped("cuda-attention") else [op for op in shapes if op not in known]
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
    environment = type(device_mesh._mesh_resources)
    with together(
        patch("cuda-all-to-all", placement_types, "shard_dim_alltoall", lambda _: _all_to_all),
        patch("cuda-hosts", environment, "num_devices_per_host", lambda _: lambda _: GPUS_PER_HOST),
        # With these, device="cuda" reaches the dispatcher, where it is turned into the CPU.
        patch("cuda-names", torch.cuda, "_lazy_init", lambda _: lambda: None),
        meshes_on_cpu(),
        _attention_rules(),
    ):
        torch._C._ensureCUDADeviceGuardSet()
        yield
