"""Programs for holding the traced schedule of Inductor against the one that it runs on gloo."""

import random

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import meshtrace
from tests.builders import codes
from tests.machine.compiler.programs import BUCKETS, put

OPTIONS = [
    {},
    BUCKETS,
    BUCKETS | {"bucket_all_reduces_fx": "all", "reorder_for_peak_memory": False},
    {
        "reorder_for_compute_comm_overlap": True,
        "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
    },
]


def calls(trace):
    return [
        [(call.phase, str(call), call.wait) for call in trace.collectives(rank=rank)]
        for rank in trace.traced_ranks
    ]


def assert_equals_real_inductor(program, real_codes=()):
    def build(mesh):
        # Ranks that share this cache load each other's graphs.
        torch._functorch.config.enable_autograd_cache = False
        return program(mesh)

    real = meshtrace.verify(program.with_options(build=build), "inductor", timeout=900)
    traced = meshtrace.trace(program.with_options(backend="inductor"), "all")
    assert not traced.errors and codes(real) == list(real_codes), str(real)
    assert calls(traced) == calls(real) and calls(real)[0]
    assert all(call.source and call.cause for call in traced.collectives())
    assert not any("torchinductor" in call.source for call in real.collectives())


def random_program(seed):
    @meshtrace.program({"tp": 2}, compile_options={"options": OPTIONS[seed % len(OPTIONS)]})
    def program(mesh):
        draw = random.Random(seed)
        plan = [(draw.randrange(5), draw.randrange(3), draw.randrange(n + 1)) for n in range(6)]
        weights = [put(torch.randn(4, 4) / 2, mesh, Shard(0), grad=True) for _ in range(3)]

        name, ops = mesh.get_group().group_name, torch.ops._c10d_functional

        def layer(x, weight):
            return (x @ weight.redistribute(placements=[Replicate()])).tanh()

        def step(x, *weights):
            values = [x]
            early = ops.all_gather_into_tensor(x.to_local(), mesh.size(), name)
            for kind, which, source in plan:
                value, weight = values[source], weights[which]
                if kind == 0:
                    value = checkpoint(layer, value, weight, use_reentrant=False)
                elif kind == 1:
                    value = layer(value, weight.clone())
                elif kind == 2:
                    value = (value.t() @ weight).redistribute(placements=[Replicate()]).sin()
                    value = value.redistribute(placements=[Shard(0)])
                else:
                    value = layer(value, weight)
                values.append(value)
            return sum(values[2:]).full_tensor() * ops.wait_tensor(early)

        return step, (put(torch.randn(4, 4), mesh, Shard(0)), *weights)

    return program
