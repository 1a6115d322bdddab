import dataclasses
import json
import math
import tracemalloc
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as offsets

import meshtrace
from meshtrace import FormatError, UsageError, opaque
from tests.builders import ROOT
from tests.exporting import cases
from tests.exporting.cases import CASES, IDS, ONE_D, Lambda, assert_right, put

SAMPLE = ROOT / "tests/samples/program-1.mtp"


def save_from_a_fake_rank(build, sizes, path, tensors="real"):
    @meshtrace.program(sizes, compile="manual", tensors=tensors)
    def saver(mesh):
        case = build(mesh)
        program = meshtrace.export(case.module, (case.inputs[0],), None, False, case.dynamic_shapes)
        meshtrace.save(program, path)
        return (lambda: None), ()

    return meshtrace.trace(saver, [math.prod(saver.mesh.values()) - 1])


def load_and_compare(build, sizes, path):
    def on_rank(_):
        for _ in range(3):
            dist.new_group()  # so that the mesh below has other group names
        mesh = torch.distributed.init_device_mesh(
            "cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        case = build(mesh)
        assert_right(case, meshtrace.load(path, mesh, case.module.state_dict()))
        return True

    assert all(meshtrace.run(on_rank, sizes, timeout=240))


@pytest.mark.parametrize(("build", "sizes"), CASES, ids=IDS)
def test_one_ranks_file_is_right_on_every_rank(build, sizes, tmp_path):
    trace = save_from_a_fake_rank(build, sizes, tmp_path / "p")
    assert not trace.errors, str(trace)
    load_and_compare(build, sizes, tmp_path / "p")


def test_a_rank_without_weights_can_write_it(tmp_path):
    assert not save_from_a_fake_rank(cases.mlp, ONE_D, tmp_path / "p", "fake").errors
    assert zipfile.ZipFile(tmp_path / "p").namelist() == ["program.json"]
    load_and_compare(cases.mlp, ONE_D, tmp_path / "p")


def test_a_trace_replaces_only_a_saved_program(tmp_path):
    (path := tmp_path / "p").write_bytes(SAMPLE.read_bytes())
    save_from_a_fake_rank(cases.mlp, ONE_D, path)
    assert path.read_bytes() != SAMPLE.read_bytes()
    path.write_text("precious")
    with pytest.raises(UsageError, match="p is no saved program"):
        save_from_a_fake_rank(cases.mlp, ONE_D, path)
    assert path.read_text() == "precious"


def test_the_sample_of_format_1_still_runs():
    load_and_compare(cases.mlp, ONE_D, SAMPLE)


@pytest.mark.parametrize(
    ("forward", "strict", "reason"),
    [
        (lambda self, x: self.rows * dist.get_rank(), False, "asks for its rank"),
        (
            lambda self, x: self.rows * self.rows.device_mesh.get_local_rank(),
            True,
            "asks for its rank",
        ),
        (lambda self, x: x.repeat(len(self.rows.to_local())), False, "this rank's uneven shard"),
        (lambda self, x: x * (1 / (self.rows.to_local() + 1).shape[0]), True, "uneven shard"),
        (lambda self, x: x + self.rows._local_tensor, True, "one rank's shard"),
        (
            lambda self, x: x + offsets(self.rows.shape, self.rows.device_mesh, [Shard(0)])[1][0],
            True,
            "asks for its rank",
        ),
    ],
)
def test_what_differs_by_rank_is_refused(forward, strict, reason, tmp_path):
    def on_rank(mesh):
        module = Lambda(forward, rows=put(torch.ones(5), mesh, Shard(0)))
        with pytest.raises(UsageError) as error:
            meshtrace.save(
                meshtrace.export(module, (torch.ones(1),), strict=strict), tmp_path / "p"
            )
        return str(error.value)

    assert all(reason in text for text in meshtrace.run(on_rank, ONE_D))
    assert not list(tmp_path.iterdir())


def test_a_rank_read_is_seen_only_through_its_patch(mesh, tmp_path, monkeypatch):
    rows = put(torch.ones(2), mesh["tp"], Shard(0))
    module = Lambda(lambda self, x: self.rows * dist.get_rank(), rows=rows)
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "rank-reads")
    meshtrace.save(meshtrace.export(module, (torch.ones(1),)), tmp_path / "p")
    assert (tmp_path / "p").exists()


def test_assumptions_about_dynamic_sizes_are_kept(tmp_path):
    def on_rank(mesh):
        module = Lambda(
            lambda self, x: self.rows.full_tensor().sum() + x * (2 if x.shape[0] % 2 == 0 else 3),
            rows=put(torch.ones(2), mesh, Shard(0)),
        )
        program = meshtrace.export(
            module, (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        )
        meshtrace.save(program, path := tmp_path / str(dist.get_rank()))
        loaded = meshtrace.load(path, mesh, module.state_dict())
        with pytest.raises(RuntimeError, match="exported for sizes with"):
            loaded(torch.ones(3))
        return loaded(torch.ones(6)).tolist()

    assert meshtrace.run(on_rank, ONE_D) == [[4] * 6] * 2


def test_what_does_not_fit_is_named(mesh):
    tp = mesh["tp"]
    state = cases.mlp(mesh).module.state_dict()
    with pytest.raises(
        UsageError, match="saved for the mesh tp=2, and this mesh is pp=2 dp=2 tp=2"
    ):
        meshtrace.load(SAMPLE, mesh, state)
    wrong = {
        "0.weight": put(torch.ones(6, 4), tp, Replicate()),
        "0.bias": torch.ones(3),
        "2.weight": put(torch.ones(4, 8), tp, Shard(1)),
    }
    with pytest.raises(UsageError) as error:
        meshtrace.load(SAMPLE, tp, wrong)
    assert str(error.value).splitlines() == [
        "the state dict does not fit the saved program:",
        "  0.weight must be a DTensor with (Shard(dim=0),) on tp=2, and has (Replicate(),) on tp=2",
        "  0.bias must be a DTensor with (Shard(dim=0),) on tp=2, and is a plain tensor",
        "  2.weight must be float32[4, 6], and is float32[4, 8]",
        "  2.bias is missing",
    ]
    module = meshtrace.load(SAMPLE, tp, state)
    assert isinstance(module, nn.Module) and module.state_dict().keys() == state.keys()
    with pytest.raises(UsageError, match=r"must be float32\[3, 4\], and is float32\[9, 4\]"):
        module(torch.ones(9, 4))
    with pytest.raises(meshtrace.MeshtraceError, match="for inference"):
        module(torch.ones(3, 4, requires_grad=True)).sum().backward()


def test_a_damaged_file_is_refused(mesh, tmp_path):
    tp, data = mesh["tp"], SAMPLE.read_bytes()
    state = cases.mlp(mesh).module.state_dict()
    for damaged in (b"", data[:200], data[:100] + bytes([data[100] ^ 1]) + data[101:]):
        (tmp_path / "p").write_bytes(damaged)
        with pytest.raises(FormatError, match="damaged"):
            meshtrace.load(tmp_path / "p", tp, state)

    text = json.dumps(json.loads(zipfile.ZipFile(SAMPLE).read("program.json")))
    for old, new, cause in [
        ('"format": 1', '"format": 4', "newer than this meshtrace"),
        ("aten::gelu.default", "os.getcwd", "does not have the op 'os.getcwd'"),
        ("aten::gelu.default", "aten::from_file.default", "does not have the op"),
        ('{"node": 4}', '{"node": 400}', "damaged"),
    ]:
        with zipfile.ZipFile(tmp_path / "p", "w") as archive:
            archive.writestr("program.json", text.replace(old, new))
        with pytest.raises(FormatError, match=cause):
            meshtrace.load(tmp_path / "p", tp, state)


def test_only_named_entries_of_the_right_size_are_unpacked(mesh, tmp_path):
    module = Lambda(lambda self, x: x + self.table, persistent=False, table=torch.arange(4.0))
    meshtrace.save(meshtrace.export(module, (torch.ones(4),)), tmp_path / "p", mesh)
    with zipfile.ZipFile(tmp_path / "p") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}

    def load_with(changes):
        with zipfile.ZipFile(tmp_path / "q", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in (entries | changes).items():
                archive.writestr(name, content)
        tracemalloc.start()
        try:
            return meshtrace.load(tmp_path / "q", mesh, {})
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 4 << 20

    zeros = bytes(32 << 20)
    assert load_with({"constants/9": zeros})(torch.ones(4)).tolist() == [1, 2, 3, 4]
    with pytest.raises(FormatError, match="the constant table takes 16 bytes, and has 33554432"):
        load_with({"constants/0": zeros})


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float
    inner: "Scale | None" = None

    def __fx_repr__(self):
        inner = self.inner and self.inner.__fx_repr__()[0]
        return f"Scale({self.factor}, inner={inner})", {"Scale": Scale}


def test_an_opaque_value_is_rebuilt_only_from_a_registered_type(mesh, tmp_path):
    from torch._library.opaque_object import get_opaque_type_name

    opaque.register_value(Scale)
    with torch.library._scoped_library("saved", "DEF") as library:
        library.define(f"scale(Tensor x, {get_opaque_type_name(Scale)} by) -> Tensor")
        library.impl("scale", lambda x, by: x * by.factor * by.inner.factor, "CPU")
        library.impl("scale", lambda x, by: torch.empty_like(x), "Meta")
        module = Lambda(lambda _, x: torch.ops.saved.scale(x, Scale(2.0, Scale(1.5))))
        meshtrace.save(meshtrace.export(module, (torch.ones(1),)), tmp_path / "p", mesh)
        assert meshtrace.load(tmp_path / "p", mesh, {})(torch.ones(1)) == 3
        opaque.uninstall()
        with pytest.raises(FormatError, match=r"not have the opaque value type '.*\.Scale'"):
            meshtrace.load(tmp_path / "p", mesh, {})
