"""An exported module. Its graph golden shows each DTensorSpec inline."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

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
