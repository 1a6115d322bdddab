"""Programs whose causes and waste are known by construction."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint

import meshtrace
from examples import basics, training
from examples.basics import put
from tests import faults
from tests.builders import codes, line_of

modes = pytest.mark.parametrize(
    "options",
    [{"compile": "manual"}, {}, {"compile_options": {"dynamic": True}}],
    ids=["eager", "static", "dynamic"],
)


def trace(step, options, *placements, grad=False):
    def build(mesh):
        return step, tuple(put(torch.ones(4, 6), mesh, p, grad=grad) for p in placements)

    result = meshtrace.trace(meshtrace.program({"tp": 2}, **options)(build), [0])
    assert not result.errors, str(result)
    return result


def causes(result):
    return [(c.phase, c.cause.kind, c.cause.op, c.cause.change) for c in result.collectives()]


@modes
def test_each_kind_forward_and_backward(options):
    def step(x, w):
        whole = x.redistribute(placements=[Replicate()])
        rows = (whole * w).cumsum(0)
        part = DTensor.from_local(rows.to_local() * 2, x.device_mesh, [Partial()])
        return funcol.all_reduce(part.full_tensor().detach(), "max", x.device_mesh) + 1, part * 1

    result = trace(step, options, Shard(1), Shard(0), grad=True)
    assert causes(result)[:4] == [
        ("forward", "explicit", "redistribute", "tp: Shard(1) -> Replicate"),
        ("forward", "implicit", "aten.cumsum.default", "tp: Shard(0) -> Replicate"),
        ("forward", "explicit", "full_tensor", "tp: Partial -> Replicate"),
        ("forward", "direct", None, None),
    ]
    calls = result.collectives()
    assert (calls[1].cause.argument, calls[3].cause.by) == ("self", "user")
    assert causes(result)[4:] == [
        ("backward", "gradient", "redistribute", "tp: Shard(0) -> Shard(1)")
    ]
    assert line_of(calls[4].source).startswith("whole = x.redistribute")


@modes
def test_an_op_in_backward_is_not_given_the_forward_cause(options):
    def step(x):
        return x.cumsum(0).redistribute(placements=[Shard(0)]).to_local().cumsum(1)

    forward, backward = trace(step, options, Shard(0), grad=True).collectives()
    assert (forward.cause.kind, backward.cause.kind) == ("implicit", "gradient")


@modes
def test_recomputed_collectives_are_marked_and_are_no_waste(options):
    def step(x):
        return checkpoint(lambda x: x.full_tensor().sin().sin(), x, use_reentrant=False)

    result = trace(step, options, Shard(0), grad=True)
    assert [(c.phase, c.cause.kind, c.cause.recomputed) for c in result.collectives()] == [
        ("forward", "explicit", False),
        ("backward", "explicit", True),
    ]
    assert not result.findings


def test_ops_that_communicate_by_themselves():
    def step(logits, target):
        with loss_parallel():
            loss = torch.nn.functional.cross_entropy(logits, target.to_local()[:, 0].long())
        return loss, logits.argmax(1), torch.cat([target, logits], 1)

    calls = trace(step, {"compile": "manual"}, Shard(1), Replicate()).collectives()
    assert {(c.cause.kind, c.cause.by or c.cause.op, c.cause.argument) for c in calls} == {
        ("direct", "loss_parallel", None),
        ("implicit", "aten.argmax.default", None),
        ("implicit", "aten.cat.default", "tensors[1]"),
    }


@pytest.mark.extra
def test_the_examples():
    (finding,) = meshtrace.trace(basics.implicit_gather).findings
    assert finding.code == "implicit-redistribute" and "aten.cumsum" in finding.message
    assert "cumsum" in line_of(finding.source)
    assert not meshtrace.trace(basics.tp_mlp).findings
    assert not meshtrace.trace(training.whole_step).findings  # It clips its gradients.
    assert not meshtrace.trace(basics.fsdp_and_tp).findings
    for mode in ("whole", "manual"):
        program = faults.write_into_sharded_slice.with_options(compile=mode)
        assert "dead-collective" in codes(meshtrace.trace(program))


def twice(x):
    return x.full_tensor().sin() + x.full_tensor().cos()


def twice_but_changed(x):
    first = x.full_tensor().sin()
    x.mul_(2)
    return first + x.full_tensor().cos()


def dropped(x):
    x.full_tensor()
    return x + 1


def forgotten(x):
    dist.all_reduce(local := x.to_local().clone(), async_op=True)
    return local


@pytest.mark.parametrize(
    ("step", "mode", "found"),
    [
        (twice, "manual", ["duplicate-collective"]),
        (twice, "whole", ["duplicate-collective"]),
        (twice_but_changed, "manual", []),
        (twice_but_changed, "whole", []),
        (dropped, "manual", ["dead-collective"]),
        (dropped, "whole", ["dead-collective"]),
        (forgotten, "manual", ["unwaited"]),
        (lambda x: x.redistribute(placements=[Replicate()], async_op=True), "manual", []),
        (lambda x: x + DTensor.from_local(torch.ones(4, 6), x.device_mesh), "whole", []),
    ],
)
def test_lints(step, mode, found):
    assert codes(trace(step, {"compile": mode}, Shard(1))) == found


def test_a_programs_rules_and_their_order(cli, write):
    write(
        "model.py",
        """
        class Layer(nn.Module):
            def forward(self, x):
                return x.cumsum(0).redistribute(placements=[Shard(0)])
        @meshtrace.program({"tp": 2}, compile="manual", forbid=["implicit-redistribute"], budgets=["exactly 1 all_gather in each layer"])
        def step(mesh):
            return nn.Sequential(Layer(), Layer(), nn.Identity()), (distribute_tensor(torch.ones(4), mesh, [Shard(0)]),)
        """,
    )
    lint, budget = cli("trace", "model.py", "-o", "t.json", "--format", "json").json[0]["findings"]
    assert lint["severity"] == "error" and "(times 2)" in lint["message"]
    assert budget["message"] == '"exactly 1 all_gather in each layer" does not hold: found 0 in 2'
    allowed = cli("trace", "t.json", "--allow", "implicit-redistribute", "--format", "json")
    assert [finding["code"] for finding in allowed.json[0]["findings"]] == ["budget"]
