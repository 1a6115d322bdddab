"""The script that a user would write: one fake rank, meta tensors, a recording AOT backend.

Usage: python tools/handwritten.py whole|blocks [FOLDER_OF_LLAMA_PY]
"""

import sys
from pathlib import Path

import torch.distributed as dist
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.insert(0, sys.argv[2] if sys.argv[2:] else str(Path(__file__).parent.parent / "examples"))
import llama

seen = []


def recording(graph, inputs):
    names = [str(node.target) for node in graph.graph.nodes]
    collectives = [name for name in names if "c10d" in name and "wait" not in name]

    def run(*args):
        seen.extend(collectives)
        return graph(*args)

    return make_boxed_func(run)


dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=512)
mesh = init_device_mesh("cpu", (64, 8), mesh_dim_names=("dp", "tp"))
model, args, kwargs = llama.llama_8b_tp(mesh)
backend = aot_autograd(fw_compiler=recording, partition_fn=min_cut_rematerialization_partition)
for part in [model] if sys.argv[1] == "whole" else model.model.layers:
    part.compile(backend=backend)
model(*args, **kwargs).logits.sum().backward()
print(len(seen), "collectives")
