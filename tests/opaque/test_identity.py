import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema
from torch.fx.experimental.proxy_tensor import make_fx

import meshtrace
from examples.basics import parallel_mlp
from meshtrace import opaque
from tests.builders import codes, line_of


@pytest.mark.parametrize("mode", [contextlib.nullcontext, FakeTensorMode])
def test_deepcopy_copies_all_but_the_meshes(mesh, mode):
    tp = mesh["tp"]
    module = parallel_mlp(tp)
    module.group = tp.get_group()
    schema = OpSchema(torch.ops.aten.neg.default, (module[0].weight._spec,), {})
    with mode():
        twin, twin_schema = opaque.deepcopy((module, schema))
    old, new = module[0].weight, twin[0].weight
    assert (
        new.device_mesh is old.device_mesh is twin_schema.args_schema[0].mesh
        and twin.group is module.group
    )
    assert twin_schema.args_schema[0] is not old._spec and isinstance(new, torch.nn.Parameter)
    assert torch.equal(new.to_local(), old.to_local())
    assert new.to_local().data_ptr() != old.to_local().data_ptr()
    assert copy.deepcopy(tp) is not tp


def test_copies_of_fake_tensors_still_mix(mesh):
    tp = mesh["tp"]
    with FakeTensorMode():
        x = DTensor.from_local(torch.ones(2), tp, [Shard(0)])
        assert (opaque.deepcopy(x) + x).device_mesh is tp


def test_a_copy_made_before_flattening_reduces_once():
    def on_rank(mesh):
        spec = DTensor.from_local(torch.ones(2), mesh, [Partial(), Partial()])._spec
        kept = opaque.deepcopy(spec)
        mesh._flatten()

        def reduce(x):
            partial = DTensor.from_local(x, kept.mesh, kept.placements)
            return partial.redistribute(placements=[Replicate(), Replicate()]).to_local()

        graph = make_fx(reduce, tracing_mode="fake")(torch.ones(2))
        return graph.code.count("all_reduce.default"), graph(torch.ones(2)).tolist()

    assert meshtrace.run(on_rank, {"dp": 2, "tp": 2}) == [(1, [4, 4])] * 4


@pytest.mark.parametrize("mode", ["whole", "manual"])
def test_trace_warns_of_a_mesh_copy(mode, monkeypatch):
    def trace(duplicate):
        @meshtrace.program({"dp": 2, "tp": 2}, compile=mode)
        def program(mesh):
            return duplicate(parallel_mlp(mesh["tp"])), (torch.ones(4, 8),)

        return meshtrace.trace(program, [0])

    (finding,) = trace(copy.deepcopy).findings
    assert finding.code == "mesh-copy"
    assert "duplicate(" in line_of(finding.message.split("\n")[0].split()[-1])
    assert not trace(opaque.deepcopy).findings
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "mesh-identity")
    assert not trace(copy.deepcopy).findings


@pytest.mark.parametrize(
    ("compiler", "name", "skip", "warned"),
    [
        (torch.compile, "tp", "", True),
        (meshtrace.compile, "tp", "", False),
        (lambda fn: fn, "tp", "", True),
        (lambda fn: fn, "tp", "redistributes", False),
        (lambda fn: fn, "other", "", False),
        (lambda fn: opaque.install() or fn, "tp", "", False),
        (lambda fn: opaque.install() or fn, "tp", "own-groups", True),
    ],
)
def test_trace_warns_of_a_wrong_group(compiler, name, skip, warned, monkeypatch):
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        twin = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=(name,))
        gather = compiler(lambda x, m: (DTensor.from_local(x, m, [Shard(0)]) * 2).full_tensor())
        return (lambda x: [gather(x, each) for each in (mesh, twin)]), (torch.ones(2),)

    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    trace = meshtrace.trace(program, [0])
    assert not trace.errors and ("wrong-group" in codes(trace)) == warned
