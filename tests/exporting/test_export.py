"""Exported programs on real gloo ranks, against a single-process model."""

import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import meshtrace
from meshtrace._torch.version import torch_version
from tests.exporting import cases
from tests.exporting.cases import CASES, IDS, ONE_D, assert_right


@pytest.mark.long
@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
@pytest.mark.parametrize(("build", "mesh"), CASES, ids=IDS)
def test_export_and_its_lowering_give_the_right_numbers(build, mesh, strict):
    def on_rank(mesh):
        case = build(mesh)
        x = case.inputs[0]
        program = meshtrace.export(case.module, (x,), None, strict, case.dynamic_shapes)
        assert_right(case, program.module())
        with torch.inference_mode(build is not cases.llama):
            assert_right(case, program.module())

        lowered = meshtrace.lower(program)
        targets = {str(node.target) for node in lowered.graph.nodes if node.op == "call_function"}
        assert targets
        assert not any("meshtrace" in name or "flat_apply" in name for name in targets)
        assert not any(isinstance(weight, DTensor) for weight in lowered.state_dict.values())
        if isinstance(x, DTensor):
            torch.testing.assert_close(lowered.module()(x.to_local()), case.module(x).to_local())
            with pytest.raises(meshtrace.UsageError, match=r"meshtrace\.lower"):
                program.run_decompositions()
        else:
            assert_right(case, lowered.module())
            if not strict and build is not cases.llama:
                assert_right(case, program.run_decompositions().module())
                assert_right(case, program.run_decompositions({}).module())
        return program.graph_module.code

    codes = meshtrace.run(on_rank, mesh, timeout=240)
    assert "DTensorSpec(mesh=live_mesh('cpu'" in codes[0] or build is cases.dtensor_in_and_out


def test_a_gradient_is_an_error_and_stock_export_is_guarded_too():
    def on_rank(mesh):
        meshtrace.opaque.install()
        case = cases.mlp(mesh)
        program = torch.export.export(case.module, (case.inputs[0],))
        decomposed = program.run_decompositions()
        assert_right(case, decomposed.module())
        columns = meshtrace.lower(meshtrace.export(case.module[0], (case.inputs[0],)))
        modules = [
            each.module() for each in (program, meshtrace.lower(program), decomposed, columns)
        ]
        for module in (*modules, modules[0].forward, torch.export.unflatten(program)):
            output = module(case.inputs[0].clone().requires_grad_())
            with pytest.raises(meshtrace.MeshtraceError, match="for inference"):
                output.sum().backward()
        return type(torch.export.export(torch.nn.ReLU(), (torch.ones(2),))).__name__

    assert meshtrace.run(on_rank, ONE_D) == ["ExportedProgram"] * 2


def test_dtensor_inputs():
    def on_rank(mesh):
        x, dynamic = torch.randn(6, 4), ({0: torch.export.Dim.AUTO},)
        module = cases.Lambda(lambda _, x: (x * 2).argmax(-1))
        program = meshtrace.export(
            module, (cases.put(x, mesh, Replicate()),), dynamic_shapes=dynamic
        )
        with pytest.raises(meshtrace.UsageError, match="x was exported with"):
            program.module()(cases.put(x, mesh, Shard(0)))
        return torch.equal(meshtrace.lower(program).module()(x[:5]), x[:5].argmax(-1))

    assert all(meshtrace.run(on_rank, ONE_D))


@pytest.mark.extra
def test_strict_export_of_a_scripts_own_globals(write):
    script = write(
        "script.py",
        """
        def double(x):
            return torch.mul(x, 2)
        print(meshtrace.run(lambda mesh: int(meshtrace.export(double, (torch.ones(()),), strict=True).module()(torch.ones(()))), {"tp": 1}))
        """,
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "[2]\n"


def test_strict_export_with_a_mesh_between_its_inputs(monkeypatch):
    def on_rank(mesh):
        rows, ones = cases.put(torch.arange(4.0), mesh, Shard(0)), torch.ones(4)

        def add(a, b):
            return (DTensor.from_local(b, a.device_mesh) + a).full_tensor()

        return meshtrace.export(add, (rows, ones), strict=True).module()(rows, ones * 2).tolist()

    assert meshtrace.run(on_rank, ONE_D) == [[2, 3, 4, 5]] * 2
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "export-input-order")
    if torch_version() < (2, 14):
        with pytest.raises(meshtrace.RankError):
            meshtrace.run(on_rank, ONE_D)
