"""Time to plan one cold mm over random placements: torch's enumeration against the search."""

import gc
import random
import time

import torch
import torch.distributed as dist
from sizes import is_tiny
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshtrace import sharding

CHOICES = [Replicate(), Shard(0), Shard(1), Partial()]
#: The number of mesh axes, and of cases for it.
CASES = ((1, 100), (2, 30), (3, 20), (4, 12), (5, 8))


def plan(schema, search):
    sharding.install(views=False, search=search)
    _redistribute._gen_transform_infos.cache_clear()
    gc.collect()  # Or one side pays for the garbage of the other.
    start = time.process_time()
    result = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding_non_cached(schema)
    return time.process_time() - start, result.output_spec


dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=32)
rng = random.Random(0)
for ndim, cases in ((2, 3),) if is_tiny(__doc__) else CASES:
    mesh = DeviceMesh("cpu", torch.arange(2**ndim).view([2] * ndim))
    stock = ours = 0.0
    for _ in range(cases):
        size = rng.choice([256, 8192])
        meta = TensorMeta(torch.Size([size, size]), (size, 1), torch.float32)
        specs = tuple(DTensorSpec(mesh, tuple(rng.choices(CHOICES, k=ndim)), meta) for _ in "ab")
        schema = OpSchema(torch.ops.aten.mm.default, specs, {})
        (slow, expected), (fast, got) = plan(schema, False), plan(schema, True)
        assert got == expected
        stock, ours = stock + slow, ours + fast
    times = f"stock {stock / cases * 1e3:8.1f} ms, search {ours / cases * 1e3:5.1f} ms"
    print(f"{ndim}-D, {cases:3} cases: {times}, {stock / ours:.1f} times faster", flush=True)
