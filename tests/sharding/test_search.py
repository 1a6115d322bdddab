"""The search against torch's full enumeration."""

import random

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard, _collective_utils
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema, RuntimeSchemaInfo
from torch.distributed.tensor._ops import utils
from torch.distributed.tensor.placement_types import _StridedShard

from meshtrace._torch.dtensor import propagator
from meshtrace.sharding.search import _Search, plan_search

aten = torch.ops.aten
LISTS = RuntimeSchemaInfo(1, needs_pytree=True)
OPS = {
    "mm": lambda t, m, k, n: (aten.mm.default, (t(m, k), t(k, n))),
    "addmm": lambda t, m, k, n: (aten.addmm.default, (t(n), t(m, k), t(k, n))),
    "add": lambda t, m, k, n: (aten.add.Tensor, (t(m, k), t(m, k))),
    "broadcast": lambda t, m, k, n: (aten.mul.Tensor, (t(m, k), t(k))),
    "in place": lambda t, m, k, n: (aten.add_.Tensor, (t(m, k), t(m, k))),
    "cat": lambda t, m, k, n: (aten.cat.default, ([t(m, k), t(n, k), t(m, k)], 0)),
    "foreach": lambda t, m, k, n: (aten._foreach_add.List, ([t(m, k), t(n)], [t(m, k), t(n)])),
}


def random_spec(rng, mesh, shape):
    dims = range(len(shape))
    choices = [
        Replicate(),
        Partial(rng.choice(["sum", "sum", "avg", "max"])),
        *map(Shard, dims),
        *map(Shard, dims),
    ]
    strided = rng.random() < 0.2
    choices += [_StridedShard(dim, split_factor=2) for dim in dims] * 2 * strided
    placements = tuple(rng.choice(choices) for _ in range(mesh.ndim))
    options = {}
    if mesh.ndim < 3 and rng.random() < 0.3:
        options["use_strided_shard_as_shard_order"] = False
        if not strided:
            order = DTensorSpec.compute_default_shard_order(placements)
            options["shard_order"] = tuple(
                ShardOrderEntry(e.tensor_dim, e.mesh_dims[::-1]) for e in order
            )
    like = torch.empty(shape, device="meta")
    return DTensorSpec(
        mesh, placements, TensorMeta(like.shape, like.stride(), like.dtype), **options
    )


def decision(schema):
    try:
        result = propagator().propagate_op_sharding_non_cached(schema)
    except (RuntimeError, AssertionError) as error:
        return type(error)
    wanted = result.redistribute_schema
    return result.output_spec, wanted and wanted.args_spec


@pytest.mark.long
@pytest.mark.parametrize("name", OPS)
def test_the_same_choice_as_enumeration(mesh, name, monkeypatch):
    found, cheapest = [], _Search.cheapest
    monkeypatch.setattr(_Search, "cheapest", lambda self: found.append(cheapest(self)) or found[-1])
    rng = random.Random(name)
    grids = [[8], [2, 4], [4, 2], [1, 8], [2, 2, 2]]
    meshes = [DeviceMesh("cpu", torch.arange(8).view(grid)) for grid in grids]
    decided = 0
    for _ in range(40):
        grid = rng.choice(meshes)
        # Equal sizes make ties, small ones unshardable plans, and large ones bandwidth matter.
        sizes = [rng.choice([2, 64, 64, 4096, 30000]) for _ in range(3)]
        op, args = OPS[name](lambda *shape, grid=grid: random_spec(rng, grid, shape), *sizes)
        if op not in propagator().op_single_dim_strategy_funcs:
            pytest.skip(f"this torch has no single-axis rule for {op}, so the search is not used")
        schema = OpSchema(op, args, {}, LISTS if isinstance(args[0], list) else None)
        stock = decision(schema)
        with plan_search():
            ours = decision(schema)
        if not isinstance(stock, type):
            decided += 1
            assert ours == stock, schema
    assert decided > 15
    assert any(found), "the search chose no plan, so enumeration was compared with itself"


@pytest.mark.parametrize(("skip", "few"), [("", True), ("plan-search", False)])
def test_it_prices_few_plans(mesh, skip, few, monkeypatch):
    priced, price = [], _collective_utils.redistribute_cost
    for module in (_collective_utils, utils):
        monkeypatch.setattr(
            module, "redistribute_cost", lambda *pair: priced.append(1) or price(*pair)
        )
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    meta = TensorMeta(torch.Size([64, 64]), (64, 1), torch.float32)
    spec = DTensorSpec(mesh, (Shard(0), Shard(1), Partial()), meta)
    with plan_search():
        propagator().propagate_op_sharding_non_cached(OpSchema(aten.mm.default, (spec, spec), {}))
    assert priced and (len(priced) < 100) == few
