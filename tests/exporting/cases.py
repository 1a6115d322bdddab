"""Modules to export. Each case gives the distributed module, its single-process twin, and inputs."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


@dataclass
class Case:
    module: nn.Module
    reference: object
    #: The first is the example for export; all are compared.
    inputs: list
    dynamic_shapes: object = None


class Lambda(nn.Module):
    def __init__(self, fn, persistent=True, **buffers):
        super().__init__()
        self.fn = fn
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent)

    def forward(self, x):
        return self.fn(self, x)


def put(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def parallel(module, mesh, plan, *inputs, **options):
    reference = copy.deepcopy(module)
    module = parallelize_module(module, mesh, plan, src_data_rank=None)
    return Case(module, reference, list(inputs), **options)


def buffer_plus_from_local(mesh):
    tp, bias = mesh["tp"], torch.randn(4, 4)
    module = Lambda(
        lambda self, x: (DTensor.from_local(x, tp, [Replicate()]) + self.bias).full_tensor(),
        bias=put(bias, tp, Shard(0)),
    )
    return Case(module, lambda x: x + bias, [torch.randn(4, 4), torch.randn(4, 4)])


def mlp(mesh, *inputs, hidden=6, **options):
    module = nn.Sequential(nn.Linear(4, hidden), nn.GELU(), nn.Linear(hidden, 4))
    plan = {"0": ColwiseParallel(use_local_output=hidden % 2 == 0), "2": RowwiseParallel()}
    return parallel(module, mesh["tp"], plan, *inputs or [torch.randn(3, 4)], **options)


def uneven_mlp(mesh):
    return mlp(mesh, hidden=5)


def dynamic_batch(mesh):
    inputs = (torch.randn(batch, 5, 4) for batch in (3, 7, 2))
    return mlp(mesh, *inputs, dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))


def embedding(mesh):
    plan = RowwiseParallel(input_layouts=Replicate())
    tokens = torch.tensor([[0, 6, 3]]), torch.tensor([[5, 1, 4]])
    return parallel(nn.Embedding(7, 4), mesh["tp"], plan, *tokens)


def no_dtensor_state(mesh):
    def forward(_, x):
        rows = DTensor.from_local(x, mesh["tp"], [Replicate()]).redistribute(placements=[Shard(0)])
        return (rows * 2).redistribute(placements=[Shard(1)]).full_tensor()

    return Case(Lambda(forward), lambda x: x * 2, [torch.randn(5, 4), torch.randn(5, 4)])


def dtensor_in_and_out(mesh):
    weight = torch.randn(4, 6)
    placements = [Shard(0), Replicate()][-mesh.ndim :]
    module = Lambda(
        lambda self, x: (x @ self.weight).relu(),
        weight=put(weight, mesh, *[Replicate(), Shard(1)][-mesh.ndim :]),
    )
    return Case(module, lambda x: (x @ weight).relu(), [put(torch.randn(5, 4), mesh, *placements)])


def flattened(mesh):
    world, scale = mesh._flatten(), torch.randn(6)
    module = Lambda(
        lambda self, x: (DTensor.from_local(x, world) * self.scale).sum().full_tensor(),
        scale=put(scale, world, Shard(0)),
    )
    return Case(module, lambda x: (x * scale).sum(), [torch.randn(6)])


def constants_and_direct_calls(mesh):
    tp, table = mesh["tp"], torch.randn(4)

    def forward(self, x):
        with torch.no_grad():
            shift = self.table * torch.tensor([1.0, 2.0, 3.0, float("inf")]).clamp(max=4)
        return funcol.all_reduce(DTensor.from_local(x, tp).to_local(), "sum", tp) + shift

    module = Lambda(forward, persistent=False, table=table)
    return Case(module, lambda x: 2 * x + table * torch.arange(1, 5), [torch.randn(4)])


def llama(mesh):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    tokens = (torch.randint(32, (2, 5)) for _ in range(2))
    return parallel(LlamaForCausalLM(config).eval(), mesh["tp"], plan, *tokens)


def assert_right(case, module):
    for x in case.inputs:
        torch.testing.assert_close(whole(module(x)), case.reference(whole(x)))


ONE_D, TWO_D = {"tp": 2}, {"dp": 2, "tp": 2}
CASES = [
    (buffer_plus_from_local, ONE_D),
    (mlp, ONE_D),
    (uneven_mlp, TWO_D),
    (dynamic_batch, ONE_D),
    (embedding, ONE_D),
    (no_dtensor_state, ONE_D),
    (dtensor_in_and_out, TWO_D),
    (flattened, TWO_D),
    (constants_and_direct_calls, TWO_D),
]
IDS = [*(build.__name__ for build, _ in CASES), "llama"]
CASES.append(pytest.param(llama, ONE_D, marks=pytest.mark.stacks))
