"""`memory-grows`, and the step at which the GPU is full."""

import re

import pytest

import meshtrace
from meshtrace.loop_checks.memory.rises import Rise, growth
from tests.loop_checks.test_whole_run import only

KEEPING = """
import collections
model, kept = DDP(nn.Linear(4, 2**16).cuda()), KEPT
optimizer = torch.optim.Adam(model.parameters())
for step in range(STEPS):
    out = model(torch.randn(4, 4).cuda() + rank)
    (loss := out.sum()).backward()
    optimizer.step()
    KEEP
"""
GROWTH = {
    "outputs": ("[]", "kept.append(out.detach())", "1 MiB more"),
    "a copy": ("[]", "kept.append(out.detach().half())", "512 KiB more"),
    "now and then": ("[]", "step % 4 or kept.append(out.detach() * 2)", "256 KiB more"),
    "one tensor": ("torch.ones(0).cuda()", "kept = torch.cat([kept, out.detach()])", "1 MiB more"),
    "on the host": ("[]", "kept.append(out.detach().cpu())", None),
    "losses": ("[]", "kept.append(loss.detach())", None),
    "a window": ("collections.deque(maxlen=10)", "kept.append(out.detach())", None),
    "a long window": ("collections.deque(maxlen=999)", "kept.append((out.detach(), 1))", None),
    "too long a window": ("collections.deque(maxlen=10**5)", "kept.append(out.detach())", None),
    "cleared": ("[]", "kept.append(out.detach()); step % 25 or kept.clear()", None),
    "garbage": ("0", "kept = [out.detach() * 2]; kept.append(kept)", None),
}


def keeping(name, steps=60):
    kept, keep, _ = GROWTH[name]
    return KEEPING.replace("KEPT", kept).replace("KEEP", keep).replace("STEPS", str(steps))


@pytest.mark.parametrize("name", GROWTH)
def test_memory_grows(traced, name):
    trace = traced(keeping(name))
    if (said := GROWTH[name][2]) is None:
        assert not trace.findings
    else:
        assert only(trace).code == "memory-grows" and only(trace).message.startswith(said)
        assert only(trace).source == ("train.py:25" if name == "outputs" else "train.py:28")


def estimate_of_a_leak(script, tmp_path, steps, name="outputs", **options):
    script(keeping(name, steps).replace("2**16", "2**25"))
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path, **options)
    return meshtrace.estimate(job, "h100-sxm")


@pytest.mark.parametrize("until", [20, 100, 200])
@pytest.mark.every(3)
def test_the_step_at_which_it_runs_out_is_that_of_a_job_followed_so_far(script, tmp_path, until):
    (error,) = estimate_of_a_leak(script, tmp_path, 10**5, until=until).errors
    step = int(re.search(r"512 MiB a step, .* about step (\d+)", error.message)[1])
    for steps in (step - 3, step + 2):
        trace = estimate_of_a_leak(script, tmp_path, steps)
        is_full = trace.estimate.ranks[0].needed_bytes > trace.estimate.capacity_bytes
        assert is_full == bool(trace.errors) == (steps > step)


def test_a_tensor_that_is_made_anew_runs_out_at_half_the_size(script, tmp_path):
    (error,) = estimate_of_a_leak(script, tmp_path, 10**5, "one tensor", until=20).errors
    step = int(re.search(r"about step (\d+)", error.message)[1])
    for steps in (step - 3, step + 2):
        (rank, *_) = (
            trace := estimate_of_a_leak(script, tmp_path, steps, "one tensor")
        ).estimate.ranks
        assert (rank.peak_bytes + rank.outside_bytes > trace.estimate.capacity_bytes) == (
            steps > step
        )


def test_a_saved_estimate_still_runs_out(script, cli):
    script(keeping("outputs", 10**6))
    first = cli(
        "estimate",
        "--hardware=h100-sxm",
        "--until=20",
        "-o",
        "t.json",
        "--",
        "torchrun",
        "train.py",
    )
    said = [re.findall(r"about\s+step\s+\S+", each.out) for each in (first, cli("check", "t.json"))]
    assert said[0] == said[1] != []


@pytest.mark.parametrize(
    ("name", "loop", "fails"),
    [
        ("outputs", "for _ in range(9000):\n  for step in range(10):", True),
        ("outputs", "for _ in range(6000):\n  for step in range(10):", False),
        ("a long window", "for step in range(10**6):", False),
        ("too long a window", "for step in range(10**6):", True),
    ],
)
def test_whether_the_job_or_the_growth_ends_first(script, tmp_path, name, loop, fails):
    script(keeping(name).replace("for step in range(60):", loop))
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path, until=201)
    errors = meshtrace.estimate(job, "h100-sxm").errors
    assert [each.code for each in errors] == ["out-of-memory"] * fails


def test_growth_that_is_allowed_does_not_run_out(script, tmp_path):
    script(keeping("outputs", 10**6))
    job = meshtrace.job("torchrun train.py", cwd=tmp_path, until=20, allow=["memory-grows"])
    assert not meshtrace.estimate(job, "h100-sxm").findings


def test_a_pile_is_named_by_what_holds_it(traced):
    holder = "type('Meter', (), {})(); kept.seen = {'out': []}"
    text = (
        keeping("outputs").replace("[]", holder).replace("kept.append", "kept.seen['out'].append")
    )
    assert "pile up in kept.seen['out']." in only(traced(text)).message


@pytest.mark.parametrize(("name", "verdict"), [("outputs", "fits so far"), ("cleared", "fits")])
def test_a_job_that_leaks_fits_only_so_far(script, cli, name, verdict):
    script(keeping(name))
    out = cli("estimate", "--hardware=h100-sxm", "--", "torchrun", "train.py").out
    assert re.findall(r"fits(?: so far)?", out)[0] == verdict


@pytest.mark.parametrize(
    ("added", "called"),
    [("score", "judge"), ("score.detach()", "judge"), ("score", "compiled")],
)
def test_a_sum_that_keeps_its_graphs_is_one_finding(traced, added, called):
    trace = traced(
        f"""
        model, total = nn.Sequential(nn.Linear(4, 4096), nn.Tanh()).cuda(), 0
        def judge(x):
            return model(x).exp().sum()
        compiled = torch.compile(judge, backend="aot_eager")
        for _ in losses(DDP(model), steps=20):
            score = {called}(torch.randn(8, 4).cuda())
            total += {added}
        """,
        "--nproc-per-node 1",
    )
    said = "256 KiB more stays on the GPU with each step\n  total keeps the autograd graph"
    assert [e.message.startswith(said) for e in trace.findings] == [True] * (added == "score")


def test_one_late_rise_is_no_growth():
    def rises(*steps):
        return [Rise(step, n << 25, n) for n, step in enumerate(steps, 1)]

    assert growth(rises(1, 2, 11), 15) == 0
    assert growth(rises(1, 2, 3), 3) == 1 << 25 and growth(rises(1, 8, 16), 20) == 1 << 22
