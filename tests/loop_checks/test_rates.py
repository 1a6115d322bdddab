"""Replicas that later steps update at different rates, held against real ranks."""

import textwrap

import pytest
import torch

from tests.real_runs import for_the_cpu, on_gloo

LOOP = """
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda())
optimizer = {optimizer}
torch.manual_seed(rank)
group, best = optimizer.param_groups[0], None
decay = lr_scheduler.StepLR(optimizer, 1, 0.5)
plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience={patience})
def own():
    with torch.no_grad():
        return model(torch.randn(2, 4, device="cuda")).square().mean() * (0.1 + rank * 9) ** epoch
def reduced(value):
    dist.all_reduce(value)
    return value
def share_the_rate():
    rate = torch.tensor(group["lr"], device="cuda")
    dist.broadcast(rate, 0)
    if rank:
        group["lr"] = rate.item()
for epoch in range(6):
    for _ in range({steps}):
        loss = model(torch.randn(2, 4, device="cuda")).square().mean()
        loss.backward()
        if not ({skips}):
            optimizer.step()
        optimizer.zero_grad()
{body}
"""
SGD = "torch.optim.SGD(model.parameters(), 0.001)"
BY_HAND = "now = {}.item()\nif best is not None and now > best:\n    group['lr'] /= 2\nbest = now"
SUMMED = "now = sum(own().item() for _ in range(3))\n"
#: Each fault, and its twin.
PAIRS = {
    "a plateau": ("plateau.step(own())", "plateau.step(reduced(own()))"),
    "a plateau of a Python sum": (
        SUMMED + "plateau.step(metrics=now)",
        SUMMED + "plateau.step(reduced(torch.tensor(now, device='cuda')).item())",
    ),
    "a plateau on one rank": (
        "now = reduced(own())\nif rank == 0:\n    plateau.step(now)",
        "now = own()\nif rank == 0:\n    plateau.step(now)\nshare_the_rate()",
    ),
    "a decay by hand": (BY_HAND.format("own()"), BY_HAND.format("reduced(own())")),
    "a scheduler on one rank": (
        "if rank == 0:\n    decay.step()",
        "if rank == 0:\n    decay.step()\nshare_the_rate()",
    ),
    "a rate that one rank sets": ("if rank == 0:\n    group['lr'] /= 2", "group['lr'] /= 2"),
}


def loop(body, optimizer=SGD, patience=0, steps=5, skips="False"):
    body = textwrap.indent(body, "    ")
    return LOOP.format(body=body, optimizer=optimizer, patience=patience, steps=steps, skips=skips)


def codes(trace):
    return [finding.code for finding in trace.findings]


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.every(6)
def test_a_rate_that_ranks_do_not_share(traced, name):
    fault, twin = PAIRS[name]
    assert codes(traced(loop(fault))) == ["replicas-diverge"]
    assert not traced(loop(twin)).findings


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.every(6)
def test_an_epoch_that_outlasts_the_followed_steps(traced, name):
    fault, twin = (traced(loop(body, steps=50), until=20) for body in PAIRS[name])
    assert not twin.findings
    assert codes(fault) == ["replicas-diverge"]


def test_the_finding_names_the_step_the_rates_and_the_schedulers_line(traced, tmp_path):
    (finding,) = traced(loop(PAIRS["a scheduler on one rank"][0])).findings
    line = (tmp_path / "train.py").read_text().splitlines().index("        decay.step()") + 1
    assert finding.source == f"train.py:{line}" and "after step 6" in finding.message
    assert "0.0005 on rank 0, and 0.001 on rank 1" in finding.message


@pytest.mark.long
@pytest.mark.parametrize("steps", [5, pytest.param(400, marks=pytest.mark.extra)])
def test_a_patience_that_outlasts_the_run(traced, steps):
    fault, twin = (loop(body, patience=50, steps=steps) for body in PAIRS["a plateau"])
    assert codes(traced(fault, until=300)) == ["replicas-diverge"]
    assert not traced(twin, until=300).findings


@pytest.mark.long
def test_without_its_patch_a_long_patience_hides_the_fault(traced, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "scheduler-steps")
    assert not traced(loop(PAIRS["a plateau"][0], patience=50)).findings


@pytest.mark.long
@pytest.mark.parametrize("value", ["loss", "reduced(loss.detach())"])
def test_an_update_that_a_late_spike_skips(traced, value):
    trace = traced(loop("pass", skips=f"epoch == 3 and {value}.item() > 10"))
    assert codes(trace) == ["replicas-diverge"] * (value == "loss")
    assert not any("learning rate" in each.message for each in trace.findings)


@pytest.mark.long
def test_weights_that_their_owner_sends_out_stay_equal(traced):
    zero = "ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.001)"
    assert not traced(loop(PAIRS["a plateau"][0], optimizer=zero)).findings


@pytest.mark.extra
def test_a_policy_can_allow_it(traced):
    for name in ("a plateau", "a scheduler on one rank"):
        assert not traced(loop(PAIRS[name][0]), allow=["replicas-diverge"]).findings


@pytest.mark.extra
def test_real_ranks_part_only_with_the_fault(script):
    jobs = {}
    for number, body in enumerate(body for pair in PAIRS.values() for body in pair):
        ending = "torch.save(model.module[0].weight, f'{__file__}{rank}')"
        path = script(loop(body) + ending, f"train{number}.py")
        jobs[str(path)] = (2, for_the_cpu(path))
    on_gloo(jobs)
    weights = ([torch.load(f"{path}{n}", weights_only=True) for n in (0, 1)] for path in jobs)
    are_equal = [torch.allclose(*both, rtol=0, atol=1e-7) for both in weights]
    assert are_equal == [False, True] * len(PAIRS)


def test_rates_that_differ_in_the_traced_steps(traced):
    trace = traced("""
        optimizer = torch.optim.SGD((model := DDP(nn.Linear(4, 4).cuda())).parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(9):
            model(torch.randn(2, 4).cuda() + rank).sum().backward()
            optimizer.step()
            rank or scheduler.step()
        """)
    (error,) = trace.errors
    assert "after step 2" in error.message and "0.5 on rank 0, and 1 on rank 1" in error.message
    assert f"Only rank 0 has stepped the scheduler, at {error.source}." in error.message
