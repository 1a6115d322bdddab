"""What stock torch does, it still does once our remedies are installed."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.attention.flex_attention import flex_attention

import meshtrace
from meshtrace import opaque, sharding
from tests.exporting import cases
from tests.exporting.cases import ONE_D, put
from tests.exporting.random_modules import Pending, Random, whole

SEEDS = range(int(os.environ.get("PARITY_SEEDS", "9")))


def eagerly(module):
    output = whole(module(*module.example))
    if output.requires_grad:
        output.square().sum().backward()
    return [output, *(whole(each.grad) for each in module.parameters())]


def compiled(module):
    module.compile(backend="aot_eager")
    torch.compiler.reset()
    return eagerly(module)


def through(export):
    def run(module):
        with torch.no_grad():
            return [whole(export(module, module.example).module()(*module.example))]

    return run


def outcomes(way, mesh, seeds=SEEDS):
    def outcome(seed):
        try:
            return way(Random(seed, mesh))
        except Exception as error:
            return error

    return {seed: outcome(seed) for seed in seeds}


@pytest.mark.extra
def test_random_modules_give_the_same_results_and_errors():
    def on_rank(mesh):
        ways = {"eager": eagerly, "compiled": compiled, "export": through(torch.export.export)}
        seeds = {"eager": range(8 * len(SEEDS)), "compiled": SEEDS[::2], "export": SEEDS}
        stock = {name: outcomes(way, mesh, seeds[name]) for name, way in ways.items()}
        ways["ours"], stock["ours"] = through(meshtrace.export), stock["export"]
        differences = []
        for install, names in ((opaque.install, ways), (sharding.install, ["eager", "ours"])):
            install()
            for name in names:
                for seed, now in outcomes(ways[name], mesh, stock[name]).items():
                    before, truth = stock[name][seed], stock["eager"][seed]
                    if not agrees(before, now, truth, mends_views=install is sharding.install):
                        differences.append((install.__module__, name, seed, before, now))
        failures = sum(isinstance(each, Exception) for each in stock["eager"].values())
        return [repr(each)[:900] for each in differences], failures

    for differences, failures in meshtrace.run(on_rank, ONE_D, timeout=600):
        assert not differences, "\n".join(differences)
        assert 0 < failures < 4 * len(SEEDS)


def agrees(before, now, eager, mends_views):
    """Only what we mend may stop raising: an export of what runs eagerly, and a refused view."""
    if not isinstance(before, Exception):
        return not isinstance(now, Exception) and close(before, now)
    if not isinstance(now, Exception):
        return mends_views if isinstance(eager, Exception) else close(eager[:1], now[:1])
    # Stock export can stumble over a spec before it comes to the module's own error.
    return isinstance(now, type(before)) or type(now) is type(eager)


def close(one, other):
    return all(
        a is b is None or torch.allclose(a, b, rtol=1e-4, atol=1e-4)
        for a, b in zip(one, other, strict=True)
    )


@pytest.mark.sweep
def test_what_stock_export_does_with_dtensors(mesh):
    """These are the claims of docs/reference/library.md."""
    x, weight = torch.ones(2, 4), put(torch.ones(4, 4), mesh["tp"], Shard(1))
    for fn, given in [
        (lambda self, x: x @ self.weight, put(x, mesh["tp"], Replicate())),
        (lambda self, x: x @ self.weight.to_local(), x),
    ]:
        module = cases.Lambda(fn, weight=weight)
        assert torch.export.export(module, (given,)).module()(given).shape == module(given).shape
    gathering = cases.Lambda(lambda self, x: x @ self.weight.full_tensor(), weight=weight)
    for module in (gathering, cases.mlp(mesh).module):
        with pytest.raises(RuntimeError, match="non-fx-graphable type"):
            torch.export.export(module, (x,))


@pytest.mark.parametrize(
    "fn",
    [
        lambda _, x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)),
        lambda _, x: torch.while_loop(lambda x: x.sum() < 99, lambda x: (x * 2,), (x,))[0],
    ],
    ids=["cond", "while_loop"],
)
def test_higher_order_ops_export_and_load(fn, mesh, tmp_path):
    module, x = cases.Lambda(fn), torch.rand(1, 1, 4, 8)
    program = meshtrace.export(module, (x,))
    meshtrace.save(program, tmp_path / "p", mesh)
    for each in (program.module(), meshtrace.load(tmp_path / "p", mesh, {})):
        torch.testing.assert_close(each(x), module(x))


def test_flex_attention_exports():
    module = cases.Lambda(lambda _, x: flex_attention(x, x, x, lambda s, b, h, q, k: s + q - k))
    x = torch.rand(1, 1, 4, 8)
    torch.testing.assert_close(meshtrace.export(module, (x,)).module()(x), module(x))


def test_a_placement_of_the_users_keeps_its_class_in_a_graph(mesh):
    program = meshtrace.export(
        lambda x: DTensor.from_local(x, mesh["tp"], [Pending()]), (torch.ones(2),)
    )
    assert type(program.module()(torch.ones(2)).placements[0]) is Pending


def test_reprs_keep_torchs_spelling():
    placements = (Shard(1), Replicate(), Partial("max"), Pending())
    stock = [each.__fx_repr__() for each in placements]
    opaque.install()
    assert [each.__fx_repr__() for each in placements] == stock
    assert [opaque.fx_repr(each) for each in placements[:3]] == stock[:3]


def test_a_graph_golden_keeps_its_own_spelling():
    @meshtrace.program(ONE_D, compile="export")
    def total(mesh):
        return (lambda x: DTensor.from_local(x, mesh, [Partial()]).full_tensor()), (torch.ones(2),)

    assert "placements=(Partial(reduce_op='sum'),)" in meshtrace.trace(total).graphs[0].text


def test_a_refused_view_is_the_error_that_torchs_callers_catch(mesh):
    sharding.install()
    with pytest.raises(RuntimeError, match="without moving data") as error:
        put(torch.ones(6), mesh["tp"], Shard(0)).view(3, 2)
    assert isinstance(error.value, meshtrace.UsageError)


def test_an_exported_module_has_no_modes_as_for_stock(mesh):
    x = (torch.ones(3, 4),)
    programs = [
        torch.export.export(nn.Linear(4, 4), x),
        *(meshtrace.export(cases.mlp(mesh).module, x, training=flag) for flag in (False, True)),
    ]
    for module in (each.module() for each in programs):
        for switch in (module.train, module.eval):
            with pytest.raises(NotImplementedError, match="is not supported yet"):
                switch()


def test_lowering_keeps_annotations(mesh):
    def forward(self, x):
        with torch.fx.traceback.annotate({"stage": 1}):
            x = self.weight.full_tensor() @ x
        return x.sin()

    module = cases.Lambda(forward, weight=put(torch.ones(4, 4), mesh["tp"], Shard(0)))
    with torch.fx.traceback.preserve_node_meta():
        program = meshtrace.export(module, (torch.ones(4, 4),))
    for each in (meshtrace.lower(program), program.run_decompositions()):
        calls = [node for node in each.graph.nodes if node.op == "call_function"]
        assert any("all_gather" in str(node.target) for node in calls)
        assert [node.meta.get("custom", {}).get("stage") for node in calls] == [
            *[1] * (len(calls) - 1),
            None,
        ]
        assert all("test_parity.py" in node.meta["stack_trace"] for node in calls)


def test_an_exported_module_compiles_only_through_its_patch(mesh, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "compile-exported")
    module = meshtrace.export(cases.mlp(mesh).module, (torch.ones(3, 4),)).module()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(module, backend="eager", fullgraph=True)(torch.ones(3, 4))


@pytest.mark.extra
def test_python_exits_cleanly_with_everything_installed():
    script = """
import torch, meshtrace.opaque, meshtrace.sharding as sharding
meshtrace.opaque.install(), sharding.install()
sharding.register_rule(torch.ops.aten.sin, ["S(0) -> S(0)"], replace=True)
class Tagged(sharding.DTensorBase):
    declared_state, tag = ("tag",), None
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
