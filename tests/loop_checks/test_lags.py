"""After a loop is cut short, the script's own counts lack the steps that were left out."""

import pytest

import meshtrace
from meshtrace.reports.estimate_text import headlines

#: A step on BIG rows fits only in chunks.
JOB = """
model, step, tokens, BIG = nn.Linear(16, 2**16).cuda(), 0, 0, 400_000
optimizer = torch.optim.SGD(model.parameters())
def get_lr(it):
    return it / 5000 if it < 1500 else 1.0
def train(rows, in_chunks):
    global step, tokens
    for x in torch.randn(rows, 16, device="cuda").chunk(8 if in_chunks else 1):
        model(x).sum().backward()
    optimizer.param_groups[0]["lr"] = get_lr(step)
    optimizer.step()
    step += 1
    tokens += 4096
def run(n, rows, in_chunks=False):
    for i in range(n):
        if step >= MAX: break
        train(rows, in_chunks or TEST)
"""
STAGES = "run(2000, 8); run(100, BIG)"
SWITCHED = """
chunked = False
while step < 2000:
    train(8, chunked)
    if step == 1500: chunked = True
run(100, BIG, chunked)"""


def estimate(script, stages=STAGES, test="False", limit=10**6):
    path = script(JOB.replace("TEST", test).replace("MAX", str(limit)) + stages)
    job = meshtrace.job("torchrun --nproc-per-node 1 train.py", cwd=path.parent, until=12)
    return meshtrace.estimate(job, "h100-sxm")


@pytest.mark.parametrize(
    "case",
    [
        {"test": "step >= 2000"},
        {"test": "tokens > 4096 * 1000"},
        {"limit": 1500},
        {"stages": SWITCHED},
        {"stages": "run(2000, 8); run(100, BIG, step >= 2000)"},
        {"stages": "for n in range(4000): train(BIG if n >= 2000 else 8, step >= 2000)"},
    ],
)
def test_a_peak_that_a_lagging_count_may_cause_is_not_counted(script, case):
    trace = estimate(script, **case)
    assert not trace.findings, str(trace)
    assert trace.estimate.uncounted.bytes > 90 << 30 > trace.estimate.peak_bytes
    verdict, why, *_ = headlines(trace)
    assert "fits so far" in verdict and f"{trace.estimate.uncounted.source} tests a count" in why


@pytest.mark.parametrize(
    "case", [{}, {"limit": 2100}, {"test": "step >= 2050"}, {"test": "i >= 50"}]
)
def test_a_later_stage_that_really_does_not_fit(script, case):
    trace = estimate(script, **case)
    assert [each.code for each in trace.findings] == ["out-of-memory"]
    assert trace.estimate.uncounted is None


@pytest.mark.long
def test_the_scripts_ending_is_counted_nevertheless(script):
    ending = "run(2000, 8); torch.empty(BIG, 2**16, device='cuda')"
    trace = estimate(script, ending, test="step >= 1000")
    assert "after the loop does not fit" in trace.errors[0].message
