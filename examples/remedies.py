"""Collectives that should not be there, before and after a remedy from meshtrace.sharding."""

import torch
from torch.distributed.tensor import Shard, distribute_tensor

import meshtrace
from meshtrace import sharding


@torch.library.custom_op("examples::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.tanh(x / cap) * cap


softcap.register_fake(lambda x, cap: torch.empty_like(x))


def capped(mesh):
    return (lambda x: softcap(x, 30.0)), (distribute_tensor(torch.randn(4, 8), mesh, [Shard(1)]),)


@meshtrace.program(mesh={"tp": 2})
def custom_op_before(mesh):
    """With no rows the op can only run replicated, which takes an all_gather."""
    sharding.register_rule(softcap, [])
    return capped(mesh)


@meshtrace.program(mesh={"tp": 2})
def custom_op_after(mesh):
    """No collective: the op is pointwise, so it can run on any shard."""
    sharding.register_rule(softcap, lambda x, cap: [f"S({d}) -> S({d})" for d in range(x.ndim)])
    return capped(mesh)


def regrouped(mesh):
    x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(1)])
    return (lambda x: x.reshape(2, 16).relu()), (x,)


@meshtrace.program(mesh={"tp": 2})
def reshape_before(mesh):
    """Stock torch gathers the whole tensor to reshape it."""
    return regrouped(mesh)


@meshtrace.program(mesh={"tp": 2})
def reshape_after(mesh):
    """No collective: each rank's elements are a strided shard of the new shape."""
    sharding.install(views=True)
    return regrouped(mesh)
