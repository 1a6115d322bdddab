"""Exported modules. Their graph goldens show each DTensorSpec inline."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshtrace


class AddBuffer(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.register_buffer("offset", distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)]))

    def forward(self, x):
        return (DTensor.from_local(x, self.mesh, [Replicate()]) + self.offset).full_tensor()


@meshtrace.program(mesh={"tp": 2}, compile="export")
def inline_spec(mesh):
    """forward: all_gather tp."""
    return AddBuffer(mesh), (torch.randn(4, 4),)


@meshtrace.program(mesh={"tp": 2}, compile="export", compile_options={"training": True})
def trained(mesh):
    """forward: all_reduce tp. backward: all_reduce tp, for the input's gradient."""
    mlp = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return mlp, (torch.randn(2, 4, requires_grad=True),)
