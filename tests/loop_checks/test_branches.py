"""Values that can differ between ranks and decide a collective, each beside its correct twin."""

import pytest

import meshtrace
from meshtrace.loop_checks.branches.outcomes import MAX_READS
from tests.builders import codes, line_of
from tests.real_runs import job_of

#: The branch is on line 27.
LOOP = """
    model = DDP(nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    torch.manual_seed(rank)
    for _ in range(9):
        loss = model(x := torch.randn(2, 4, device="cuda")).sum()
        value = {value}; {reduce}
        if {test}:
            {then}
        loss.backward()
        optimizer.step()
"""
TESTS = {
    "NaN": ("loss.detach().clone()", "value.isnan()"),
    "spike": ("loss.detach().clone()", "value.item() > 1e3"),
    "empty batch": ("(x > -9).sum()", "value == 0"),
}


def loop(name, then="continue", reduce=""):
    value, test = TESTS[name]
    return LOOP.format(value=value, test=test, then=then, reduce=reduce)


def test_the_read_the_branch_and_the_collective_are_named():
    (finding,) = meshtrace.trace(job_of(2, "skip_nan_batch.py")).findings
    assert finding.code == "divergent-branch" and "skip_nan_batch.py" in finding.source
    assert "if " in line_of(finding.source) and "all_reduce" in finding.message
    assert f"read at {finding.source}" in finding.message
    assert not meshtrace.trace(job_of(2, "skip_nan_batch.py", "fixed")).findings


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.every(3)
def test_a_skipped_backward_is_an_error_unless_the_value_was_reduced(name, traced):
    (finding,) = traced(loop(name)).errors
    assert (finding.code, finding.source) == ("divergent-branch", "train.py:27")
    assert not traced(loop(name, reduce="dist.all_reduce(value)")).errors


@pytest.mark.parametrize("name", TESTS)
def test_a_branch_that_only_logs_is_quiet(name, traced):
    assert not traced(loop(name, then="print('odd batch', x)")).findings


def test_a_collective_that_only_the_other_way_runs_is_found(traced):
    (finding,) = traced(loop("spike", then="dist.barrier()")).errors
    assert finding.code == "divergent-branch" and "barrier" in finding.message


@pytest.mark.extra
def test_a_value_must_be_reduced_over_each_axis_that_waits(traced):
    def over(*axes):
        made = 'mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("a", "b"))'
        reduce = "; ".join(f"dist.all_reduce(value, group=mesh.get_group({a!r}))" for a in axes)
        return traced(f"    {made}{loop('NaN', reduce=reduce)}", "--nproc-per-node 4").errors

    assert "can differ along b" in over("a")[0].message and not over("a", "b")


def test_a_skipped_optimizer_step_parts_replicas(traced):
    text = """
        model = DDP(nn.Linear(4, 4).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        torch.manual_seed(rank)
        for _ in range(9):
            (loss := model(torch.randn(2, 4, device="cuda")).sum()).backward()
            if {}.isfinite():
                optimizer.step()
    """
    assert codes(traced(text.format("loss"))) == ["replicas-diverge"]
    assert not traced(text.format("nn.utils.clip_grad_norm_(model.parameters(), 1)")).findings


@pytest.mark.extra
def test_the_bound_on_the_work_is_said(traced):
    text = "for loss in losses():\n" + "    print(loss.item())\n" * (MAX_READS + 1)
    (finding,) = traced(text, steps=1).findings
    assert f"more than {MAX_READS} places" in finding.message
    assert finding.source == f"train.py:{22 + MAX_READS}"
