"""For a script of ours: joining the peers, and making the plan's mesh."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshtrace.tracing.rank import Rank


def join_mesh(rank: Rank) -> DeviceMesh:
    sizes = rank.plan.mesh
    assert sizes is not None
    rank.process.say("meeting its peers", waits_for_peers=True)
    if has_gpus := rank.plan.machine.has_gpus:
        torch.cuda.set_device(rank.number % rank.plan.launch.ranks_per_node)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh(
        "cuda" if has_gpus else "cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)
    )
    rank.process.say("starting")
    return mesh
