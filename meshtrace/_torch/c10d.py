"""Private names of process groups and of the functional collectives."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._C._distributed_c10d import FakeWork
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh

__all__ = ["AsyncCollectiveTensor", "FakeWork"]

_functional = torch.ops._c10d_functional
ALL_GATHER = _functional.all_gather_into_tensor.default
REDUCE_SCATTER = _functional.reduce_scatter_tensor.default
#: Turns a pending result into an AsyncCollectiveTensor.
WRAP_PENDING = _functional._wrap_tensor_autograd.default


def world() -> distributed_c10d._World:
    """torch's record of the process groups that exist."""
    return distributed_c10d._world


def resolve_process_group(name: str) -> dist.ProcessGroup:
    return distributed_c10d._resolve_process_group(distributed_c10d.GroupName(name))


def group_of_ranks(ranks: list[int], tag: str) -> dist.ProcessGroup:
    group = funcol._resolve_group(ranks, tag)
    return resolve_process_group(group) if isinstance(group, str) else group


def axis_group_name(mesh: DeviceMesh, axis: int) -> str:
    return funcol._resolve_group_name((mesh, axis))


def init_fake_process_group(rank: int, world_size: int) -> None:
    # The import registers the backend, which a job that is only recorded must not get.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
