import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _pytree as pytree

import meshtrace
from examples.basics import put, ramp
from meshtrace import UsageError, opaque
from meshtrace._torch.opaque_types import info_of, registered


def snapshot():
    import torch.export._trace
    from torch._dynamo.variables import builder

    owners = (DeviceMesh, DTensorSpec, DTensor, Shard, torch.export._trace, builder)
    return [dict(vars(owner)) for owner in owners], info_of(DeviceMesh), info_of(DTensorSpec)


def test_install_is_idempotent_and_uninstall_restores_torch():
    before = snapshot()
    for _ in range(2):
        opaque.install()
        once = snapshot()
        opaque.install()
        assert snapshot() == once != before
        assert [opaque.kind_of(c) for c in (DeviceMesh, DTensorSpec, int)] == [
            "reference",
            "value",
            None,
        ]
        assert info_of(DeviceMesh).members == before[1].members
        opaque.uninstall()
        assert snapshot() == before


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("spec-value", SyntaxError),
        ("fx-reprs", TypeError),
        ("live-meshes", opaque.MeshLookupError),
        ("keep-meshes", ()),
    ],
)
def test_each_part_is_needed(name, symptom, mesh, monkeypatch):
    def works():
        try:
            opaque.install()
            graph = torch.fx.Graph()
            spec = DTensorSpec(DeviceMesh("cpu", [0, 1], mesh_dim_names=(name,)), (Replicate(),))
            graph.output(spec)
            found = torch.fx.GraphModule(torch.nn.Module(), graph)().mesh
            return opaque.deepcopy(spec).mesh is spec.mesh is found
        except symptom:
            return False
        finally:
            opaque.uninstall()

    assert works()
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", name)
    name += "2"
    assert not works()


def test_a_pytree_workaround_is_named():
    def on_rank(mesh):
        pytree.register_constant(DTensorSpec)
        with pytest.raises(UsageError, match=r"Remove the call .*register_constant\(DTensorSpec\)"):
            opaque.install()
        return int(meshtrace.compile(lambda x: x + 1, backend="eager")(torch.ones(())))

    assert meshtrace.run(on_rank, {"tp": 1}) == [2]


def test_an_existing_value_registration_is_kept(mesh, monkeypatch):
    monkeypatch.setattr(DTensorSpec, "__fx_repr__", lambda self: ("theirs", {}), raising=False)
    spec = DTensorSpec(mesh["tp"], (Replicate(),))
    with registered(DTensorSpec, "value"):
        opaque.install()
        assert "DTensorSpec(" in spec.__fx_repr__()[0]
        opaque.uninstall()
        assert opaque.kind_of(DTensorSpec) == "value" and spec.__fx_repr__()[0] == "theirs"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x._spec.num_shards,
        lambda x: x._spec.ndim + len(x._spec.placements),
        lambda x: x._spec.mesh.size() + x._spec.dim_map[0],
        lambda x: int(x._spec.is_sharded()),
        lambda x: x.placements[0].dim + x.device_mesh.ndim,
    ],
)
def test_code_that_reads_a_spec_still_compiles(installed, mesh, read, dynamic):
    torch._dynamo.reset()
    x = put(ramp(4, 2), mesh["tp"], Shard(0))
    scale = torch.compile(
        lambda x: x * read(x), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    assert torch.equal(scale(x).to_local(), x.to_local() * read(x))


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float

    def __fx_repr__(self):
        return f"Scale({int(self.factor)})", {"Scale": Scale}


def test_a_users_value_type(installed):
    with pytest.raises(UsageError, match=r"evaluates to Scale\(factor=1\), which does not equal"):
        opaque.register_value(Scale, examples=[Scale(1.5)])
    assert opaque.kind_of(Scale) is None
    opaque.register_value(Scale, members=["factor"], examples=[Scale(2)])
    scaled = torch.compile(lambda x, s: x * s.factor, backend="aot_eager", fullgraph=True)
    assert [int(scaled(torch.ones(()), Scale(n))) for n in (2, 3)] == [2, 3]
    with pytest.raises(UsageError, match="does not equal"):
        Scale(1.5).__fx_repr__()


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ({}, "__eq__"),
        ({"__eq__": lambda *_: True}, "__hash__"),
        ({"__eq__": lambda *_: True, "__hash__": lambda _: 0}, "__fx_repr__"),
    ],
)
def test_a_value_type_needs_equality_hash_and_repr(body, lacking):
    with pytest.raises(UsageError, match=f"Bad needs a {lacking}"):
        opaque.register_value(type("Bad", (), body))


def test_a_users_reference_type(installed):
    class Knob(opaque.ReferenceBase):
        def __init__(self, level):
            self.level = level

    with pytest.raises(UsageError, match="must derive from"):
        opaque.register_reference(Scale)
    opaque.register_reference(Knob, guard=lambda knob: [knob.level], members=["level"])
    graphs = []
    turned = torch.compile(lambda x, k: x * k.level, backend=lambda g, _: graphs.append(g) or g)
    assert [int(turned(torch.ones(()), Knob(n))) for n in (2, 2, 3)] == [2, 2, 3]
    assert len(graphs) == 2


def gather(x, mesh):
    return DTensor.from_local(x, mesh, [Shard(0)]).full_tensor() + 0


@pytest.mark.parametrize("skip", ["", "group-guard"])
@pytest.mark.parametrize("passed", ["mesh", "dtensor"])
def test_compile_uses_each_meshs_own_groups(passed, skip, monkeypatch):
    def on_rank(mesh):
        twin = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("tp",))
        x = torch.tensor([float(dist.get_rank())])
        fn = gather if passed == "mesh" else lambda x: x.full_tensor() + 0

        def call(compiled, each):
            args = (x, each) if passed == "mesh" else (DTensor.from_local(x, each, [Shard(0)]),)
            assert compiled(*args).tolist() == [0, 1]

        call(torch.compile(fn, backend="aot_eager"), mesh)  # leaves code with the stock guard
        compiled = meshtrace.compile(fn, backend="aot_eager", fullgraph=True)
        for each in (mesh, twin):
            call(compiled, each)
        with torch.compiler.set_stance("fail_on_recompile"):
            for each in (mesh, twin, twin):
                call(compiled, each)
        return twin.get_group()._get_sequence_number_for_group()

    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skip)
    assert meshtrace.run(on_rank, {"tp": 2}) == [0 if skip else 3] * 2


@pytest.mark.stacks
def test_ranks_can_share_inductors_cache(tmp_path, monkeypatch):
    def on_rank(mesh):
        add = meshtrace.compile(lambda a, b: a + b)
        return (
            add(put(torch.zeros(4), mesh, Shard(0)), put(ramp(4), mesh, Replicate()))
            .full_tensor()
            .tolist()
        )

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.fspath(tmp_path))
    for _ in range(2):
        assert meshtrace.run(on_rank, {"tp": 2}, timeout=400) == [[1, 2, 3, 4]] * 2
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "rank-safe-cache")
    stock = [meshtrace.run(on_rank, {"tp": 2}, timeout=400)[0] for _ in range(2)]
    assert stock[1] != [1, 2, 3, 4]
