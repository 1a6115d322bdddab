"""For a script of ours: joining the peers, and making the plan's mesh."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshtrace.tracing.rank import Rank


def join_mesh(rank: Rank) -> DeviceMesh:
    sizes = rank.plan.mesh
    assert sizes is not None
    rank.process.say("meeting its peers", waits_for_peers=True)
    dist.init_process_group("nccl" if rank.plan.machine.has_gpus else "gloo")
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    rank.process.say("starting")
    return mesh
