import gc
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard

import meshtrace
from meshtrace import opaque
from meshtrace.opaque.reprs import FIELDS

dims, sizes = st.integers(0, 2), st.tuples(*[st.integers(0, 9)] * 3)
placements = st.one_of(
    st.builds(Shard, dims),
    st.just(Replicate()),
    st.builds(Partial, st.sampled_from(["sum", "avg", "max"])),
    st.builds(_StridedShard, dims, split_factor=st.integers(1, 4)),
    st.builds(_NormPartial, st.sampled_from([1, 2, 2.5, math.inf])),
    st.builds(_MaskPartial, st.just("sum"), offset_shape=sizes.map(torch.Size), offset_dim=dims),
)
metas = st.none() | st.builds(
    TensorMeta, sizes.map(torch.Size), sizes, st.sampled_from([torch.bfloat16, torch.int64])
)


def evaluate(source, names):
    return eval(source, {"torch": torch, **names})


def anatomy(spec):
    """What equality leaves out."""
    return (
        [(type(p), getattr(p, "norm_type", None)) for p in spec.placements],
        spec.use_strided_shard_as_shard_order,
        [type(entry) for entry in spec.shard_order or ()],
        type(spec.tensor_meta),
        type(spec.tensor_meta and spec.tensor_meta.shape),
        spec.mesh._dim_group_names,
    )


@settings(max_examples=200)
@given(data=st.data())
def test_specs_come_back_equal_and_of_the_same_types(installed, mesh, data):
    part = data.draw(
        st.sampled_from([mesh, mesh["tp"], mesh["pp", "tp"], mesh["dp", "tp"]._flatten()])
    )
    chosen = data.draw(st.tuples(*[placements] * part.ndim))
    options = {}
    if data.draw(st.booleans()):
        order = DTensorSpec.compute_default_shard_order(chosen)
        flipped = tuple(ShardOrderEntry(entry.tensor_dim, entry.mesh_dims[::-1]) for entry in order)
        strided = any(isinstance(p, _StridedShard) for p in chosen)
        options = {
            "use_strided_shard_as_shard_order": False,
            "shard_order": order if strided else flipped,
        }
    spec = DTensorSpec(part, chosen, data.draw(metas), **options)
    groups = len(dist.distributed_c10d._world.pg_map)

    graph = torch.fx.Graph()
    graph.output(spec)
    from_fx = torch.fx.GraphModule(torch.nn.Module(), graph)()
    for again in (evaluate(*opaque.fx_repr(spec)), from_fx, opaque.deepcopy(spec)):
        assert again == spec and hash(again) == hash(spec) and anatomy(again) == anatomy(spec)
    for piece in (*chosen, spec.tensor_meta, spec.shard_order):
        assert evaluate(*opaque.fx_repr(piece)) == piece
    assert len(dist.distributed_c10d._world.pg_map) == groups


def test_every_placement_class_in_torch_is_covered():
    def below(cls):
        return {cls}.union(*map(below, cls.__subclasses__()))

    defined = {c for c in below(Placement) if c.__module__.startswith("torch.distributed.tensor")}
    assert len(defined) >= 6 and defined <= {Placement, *FIELDS}


def test_a_submesh_reads_the_same_on_every_rank():
    texts = meshtrace.run(lambda mesh: opaque.fx_repr(mesh["tp"])[0], {"dp": 2, "tp": 2})
    assert set(texts) == {
        "live_mesh('cpu', ranks=range(0, 4), shape=(2, 2), names=('dp', 'tp'), part=(('tp', 2),))"
    }


@pytest.mark.parametrize("install", [True, False])
def test_no_mesh_or_two_is_an_error(mesh, install, request):
    if install:
        request.getfixturevalue("installed")
    names = ("x", f"y{install}")
    first = init_device_mesh("cpu", (4, 2), mesh_dim_names=names)
    text = opaque.fx_repr(first)
    assert evaluate(*text) is first
    second = init_device_mesh("cpu", (4, 2), mesh_dim_names=names)
    with pytest.raises(opaque.MeshLookupError, match="2 meshes fit"):
        evaluate(*text)
    del first
    assert evaluate(*text) is second
    del second
    gc.collect()
    with pytest.raises(opaque.MeshLookupError, match="no mesh in this process fits"):
        evaluate(*text)


def test_a_mesh_with_its_ranks_in_another_order(installed, mesh):
    odd = DeviceMesh("cpu", [[0, 2], [1, 3]])
    assert evaluate(*opaque.fx_repr(odd)) is odd


def test_what_cannot_be_written_says_so(mesh):
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Mine(Partial):
        pass

    with pytest.raises(meshtrace.UsageError, match="Mine has no FX repr"):
        opaque.fx_repr(Mine())
    with pytest.raises(meshtrace.UsageError, match="u0 is symbolic"):
        opaque.fx_repr(TensorMeta((ShapeEnv().create_unbacked_symint(),), (1,), torch.int8))
