from collections import Counter

import pytest

import meshtrace
from examples import basics
from tests.builders import ROOT, line_of, schedule

#: From the docstrings in examples/basics.py.
EXPECTED = {
    "mesh_input": ("all_gather tp", ""),
    "tp_mlp": ("all_reduce tp", "all_reduce tp"),
    "implicit_gather": ("all_gather tp", ""),
    "fsdp_and_tp": (
        "all_gather dp, all_reduce tp, all_gather dp, all_reduce tp",
        "all_gather dp, all_gather dp, all_reduce tp, reduce_scatter dp, reduce_scatter dp",
    ),
    "gradient_in_another_placement": ("", "all_reduce tp"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_basics_give_the_schedule_in_their_docstring(name):
    trace = meshtrace.trace(getattr(basics, name), ranks="all")
    phases = zip(("forward", "backward"), EXPECTED[name], strict=True)
    expected = [f"{phase} {call}" for phase, calls in phases for call in calls.split(", ") if call]
    assert schedule(trace) == expected
    assert len(trace.schedules) == 1 and not trace.errors


def test_the_mesh_is_an_input_of_the_dynamo_graph():
    trace = meshtrace.trace(basics.mesh_input)
    dynamo, forward = (graph.text for graph in trace.graphs)
    assert "v1: DeviceMesh(tp=2) = input" in dynamo
    assert all(f"= {name}(" in dynamo for name in ("from_local", "redistribute", "to_local"))
    assert "all_gather_into_tensor(v2, 2, group(tp)" in forward and "wait_tensor" in forward
    assert ".redistribute(" in line_of(trace.collectives()[0].source)


def llama_causes():
    """Worked out from the plan in examples/llama.py: each redistribute and its mirror, and FSDP."""
    layers = [f"model.layers.{index}" for index in range(32)]
    gathers = [f"{layer}.{part}" for layer in layers for part in ("self_attn", "mlp")]
    scatters = [
        f"{layer}.{part}" for layer in layers for part in ("self_attn.o_proj", "mlp.down_proj")
    ]
    norms = [
        f"{layer}.{part}_layernorm" for layer in layers for part in ("input", "post_attention")
    ]
    rows = [
        ("forward", "all_gather", [*gathers, "lm_head", "lm_head"], "explicit", None),
        ("forward", "reduce_scatter", [*scatters, "model.embed_tokens"], "explicit", None),
        ("backward", "reduce_scatter", [*gathers, "lm_head"], "gradient", None),
        ("backward", "all_gather", [*scatters, "model.embed_tokens"], "gradient", None),
        ("forward", "all_gather", ["", *layers], "direct", "FSDP"),
        ("backward", "all_gather", layers, "direct", "FSDP"),
        ("backward", "reduce_scatter", ["", *layers], "direct", "FSDP"),
        ("backward", "all_reduce", [*norms, "model.norm"], "direct", "FSDP"),
    ]
    return Counter(
        (phase, kind, module, *cause) for phase, kind, modules, *cause in rows for module in modules
    )


@pytest.mark.stacks
def test_llama(cli):
    program = "import resource, sys\n" + (ROOT / "examples/llama.py").read_text()
    program += (
        "\nfrom meshtrace.tracing.rank import Rank as r\nresult = r._own_result\n"
        "def measured(session):\n"
        "    print('peak', resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)\n"
        "    return result(session)\n"
        "r._own_result = measured\n"
    )
    with open("llama.py", "w") as file:
        file.write(program)
    result = cli("check", "llama.py", "--golden-dir", ROOT / "golden_graphs", "--format", "json")
    assert result.code == 0, result.out
    tp, fsdp = (trace["schedules"][0]["collectives"] for trace in result.json)
    assert (len(tp), sum(call["compiled"] for call in tp)) == (261, 256)
    assert (len(fsdp), sum(call["compiled"] for call in fsdp)) == (424, 256)
    assert sum(call["axes"] == ["dp"] for call in fsdp) == 98
    assert [trace["traced_ranks"] for trace in result.json] == [
        [0, 511],
        [0, 7, 511],
    ]  # FSDP is uneven
    assert [trace["findings"] for trace in result.json] == [[], []]
    assert (
        Counter(
            (c["phase"], c["kind"], c["module"], c["cause"]["kind"], c["cause"]["by"]) for c in fsdp
        )
        == llama_causes()
    )
    peaks = [int(line.split()[1]) for line in result.err.splitlines() if line.startswith("peak")]
    assert len(peaks) >= 4 and max(peaks) < 900  # The weights alone would be 2,000 MB a rank.
    for golden in (ROOT / "golden_graphs/llama").iterdir():
        assert len(golden.read_text().splitlines()) < 60


@pytest.mark.parametrize("target", ["basics.py::mesh_input", "exported.py"])
def test_graph_goldens_of_the_examples(cli, target):
    result = cli(
        "check", ROOT / "examples" / target, "--graphs", "--golden-dir", ROOT / "golden_graphs"
    )
    assert result.code == 0, result.out


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_traced(strict):
    program = basics.tp_mlp.with_options(compile="export", compile_options={"strict": strict})
    trace = meshtrace.trace(program, [0])
    assert schedule(trace) == ["forward all_reduce tp"] and trace.collectives()[0].module == "2"
    assert "DTensorSpec(mesh=live_mesh(" in trace.graphs[0].text
