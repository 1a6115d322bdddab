"""Schedulers that step once an epoch, so that a restart's first rates are right in any case."""

import pytest

import meshtrace

BY_EPOCH = """
from torch.optim.lr_scheduler import *
class Halving(LRScheduler):
    def get_lr(self): return [0.1 / 2 ** (self.last_epoch // 2)]
model = DDP(nn.Linear(4, 4).cuda())
optimizer, first, epoch = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 0, 0
other = StepLR(torch.optim.SGD([nn.Parameter(torch.ones(1))]), 3)
scheduler = {scheduler}
if os.path.exists("last.pt"):
    weights, state, schedule, first = torch.load("last.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(state)
    {loads} and scheduler.load_state_dict(schedule)
for epoch in range(first, 4):
    for step in range(5):
        model(torch.full((2, 4), 1.0 + rank + epoch * step, device="cuda")).sum().backward()
        optimizer.step()
    scheduler.step({given})
    if rank == 0:
        states = (each.state_dict() for each in (model, optimizer, scheduler))
        torch.save((*states, epoch + 1), "last.pt")
"""
WARMED = "SequentialLR(optimizer, [LinearLR(optimizer, total_iters=2), StepLR(optimizer, 1)], [2])"


def found(script, tmp_path, scheduler, given="", loads=False):
    script(BY_EPOCH.format(scheduler=scheduler, given=given, loads=loads))
    trace = meshtrace.resume(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))
    return [(each.severity, each.message.partition(" after")[0]) for each in trace.findings]


@pytest.mark.parametrize(
    ("scheduler", "given"),
    [
        ("StepLR(optimizer, 3)", ""),
        ("ReduceLROnPlateau(optimizer)", "1.0"),
        (WARMED, ""),
        ("LambdaLR(optimizer, lambda n: [1, 0.5, 0.2, 0.1, 0.1][n])", ""),
        ("Halving(optimizer)", ""),
    ],
)
def test_a_scheduler_must_be_loaded(script, tmp_path, scheduler, given):
    name = scheduler.partition("(")[0]
    severity = "warning" if name == "ReduceLROnPlateau" else "error"
    assert found(script, tmp_path, scheduler, given) == [(severity, f"{name} has made 0 steps")]
    assert not found(script, tmp_path, scheduler, given, loads=True)


@pytest.mark.parametrize(
    ("scheduler", "given"),
    [
        ("ExponentialLR(optimizer, 0.5)", ""),
        ("StepLR(optimizer, 3)", "epoch + 1"),
        ("LambdaLR(optimizer, lambda n: 0.5 ** (n + first))", ""),
        ("LambdaLR(optimizer, lambda _: 0.5**epoch)", ""),
    ],
)
def test_a_scheduler_that_needs_no_place(script, tmp_path, scheduler, given):
    assert not found(script, tmp_path, scheduler, given)


@pytest.mark.long
def test_a_rate_that_the_job_never_reaches_is_only_a_warning(script, tmp_path):
    assert found(script, tmp_path, "StepLR(optimizer, 30)") == [
        ("warning", "StepLR has made 0 steps")
    ]


@pytest.mark.long
def test_a_warm_up_that_is_over_needs_no_place(script, tmp_path):
    text = BY_EPOCH.format(scheduler="LinearLR(optimizer, total_iters=3)", given="", loads=False)
    warming = "        if epoch == 0 and step < 3: scheduler.step()\n"
    script(text.replace("    scheduler.step()\n", warming))
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path)
    assert not meshtrace.resume(job).findings
