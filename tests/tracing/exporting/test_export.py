"""Exported programs on real gloo ranks, against a single-process model."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import meshtrace
from tests.tracing.exporting import cases
from tests.tracing.exporting.cases import CASES, IDS, ONE_D, assert_right


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
@pytest.mark.parametrize(("build", "mesh"), CASES, ids=IDS)
def test_export_and_its_lowering_give_the_right_numbers(build, mesh, strict):
    def on_rank(mesh):
        case = build(mesh)
        x = case.inputs[0]
        program = meshtrace.export(case.module, (x,), None, strict, case.dynamic_shapes)
        assert_right(case, program.module())

        lowered = meshtrace.lower(program)
        targets = {str(node.target) for node in lowered.graph.nodes if node.op == "call_function"}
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
        for each in (program, meshtrace.lower(program), decomposed):
            output = each.module()(case.inputs[0].clone().requires_grad_())
            with pytest.raises(meshtrace.MeshtraceError, match="for inference"):
                output.sum().backward()
        return type(torch.export.export(torch.nn.ReLU(), (torch.ones(2),))).__name__

    assert meshtrace.run(on_rank, ONE_D) == ["ExportedProgram"] * 2
