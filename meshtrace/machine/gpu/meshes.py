"""Make torch decide as it would on GPUs, while the tensors stay on the CPU.

Fake CUDA tensors with gradients abort the CPU build of torch, so the places where DTensor looks
at the device are changed instead. docs/limits.md lists what can still differ.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import patches
from meshtrace._torch.c10d import axis_group_name
from meshtrace._torch.dispatch import allow_cuda_devices
from meshtrace._torch.dtensor import (
    SHARD_DIM_ALL_TO_ALL,
)
from meshtrace.machine.specs import GPUS_PER_HOST


def _all_to_all(
    tensor: torch.Tensor, gather_dim: int, shard_dim: int, mesh: DeviceMesh, axis: int
) -> torch.Tensor:
    return SHARD_DIM_ALL_TO_ALL(tensor, gather_dim, shard_dim, axis_group_name(mesh, axis))


def _on_cpu(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(mesh: DeviceMesh, device_type: str, *args: object, **kwargs: object) -> None:
        original(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return __init__


def meshes_on_cpu() -> AbstractContextManager[None]:
    """Put a mesh that asks for "cuda" on the CPU."""
    return patches.CUDA_NAMES.applied_at("__init__", _on_cpu)


@contextmanager
def as_cuda() -> Iterator[None]:
    """Inside the block, device="cuda" reaches the dispatcher, where it is turned into the CPU."""
    with (
        patches.CUDA_ALL_TO_ALL.applied(lambda _: _all_to_all),
        patches.CUDA_HOSTS.applied(lambda _: lambda _: GPUS_PER_HOST),
        patches.CUDA_NAMES.applied_at("_lazy_init", lambda _: lambda: None),
    ):
        allow_cuda_devices()
        yield
