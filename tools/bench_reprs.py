"""Time to evaluate a spec's FX repr, beside one whose repr builds a new DeviceMesh."""

import re
import timeit

import torch
import torch.distributed as dist
from sizes import is_tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshtrace import opaque


def microseconds(source, names, runs):
    code, scope = compile(source, "<repr>", "eval"), {"torch": torch, **names}
    return min(timeit.repeat(lambda: eval(code, scope), number=runs, repeat=repeats)) / runs * 1e6


repeats = 1 if is_tiny(__doc__) else 7
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
opaque.install()
for part, placements in ((mesh["tp"], [Shard(0)]), (mesh, [Replicate(), Shard(1)])):
    source, names = opaque.fx_repr(DTensor.from_local(torch.ones(4, 4), part, placements)._spec)
    ours = microseconds(source, names, 2000)
    rebuilt = f"mesh=torch.distributed.DeviceMesh('cpu', {part.mesh.tolist()}), placements"
    naive = microseconds(re.sub(r"mesh=live_mesh.*, placements", rebuilt, source), {}, 20)
    print(f"{part.ndim}-D: {ours:.1f} µs a spec, {naive / ours:.0f} times faster than rebuilding")
