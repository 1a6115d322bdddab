"""The simulated GPU against the answers of a real H100, to the probes in tools/gpu."""

import json
from pathlib import Path

import pytest

import meshtrace
from meshtrace._torch.version import torch_version
from tools.taping import recorded

PROBES = Path(__file__).parents[2] / "tools/gpu"
OPS = """
    nn.functional.layer_norm nn.functional.group_norm nn.functional.batch_norm
    nn.functional.cross_entropy nn.functional.nll_loss nn.functional.binary_cross_entropy
    nn.functional.grid_sample nn.functional.adaptive_avg_pool2d nn.functional.silu
    nn.functional.conv2d nn.functional.linear index_add index_copy index_select cdist
    select_scatter slice_scatter bitwise_not var cholesky_solve
""".split()  # noqa: SIM905
#: The memory of convolutions is off too, since cuDNN chooses among kernels with other workspaces.
KNOWN_TO_BE_OFF = {
    *("memory of elementwise | product", "memory of recurrent | GRU", "memory of recurrent | LSTM"),
    *("time of attention | efficient (64",),
    "time of sorting | sort of long rows",
}
on_the_oldest_torch = pytest.mark.skipif(torch_version() > (2, 13), reason="later ones differ")


def job_of(*command, **options):
    return meshtrace.job(["torchrun", "--nproc-per-node=1", *command], cwd=PROBES, **options)


def outcome(answer):
    return answer if answer.startswith("=") else "refused"


def test_ops_give_the_same_layouts_and_are_refused_alike(capfd):
    meshtrace.trace(job_of("ops.py", "--weights", "--only", *OPS, steps=1000, until=0))
    lines = capfd.readouterr().err.splitlines()
    ours, real = dict(json.loads(line) for line in lines if line.startswith('["')), recorded("ops")
    calls = [call for call in ours if call in real and not call.endswith("float8")]
    assert len(calls) > 500
    assert {c: outcome(ours[c]) for c in calls} == {c: outcome(real[c]) for c in calls}


@on_the_oldest_torch
def test_the_memory_and_the_time_of_single_layers(monkeypatch):
    monkeypatch.syspath_prepend(PROBES.parent)
    from bench_gpu import layers

    off = set()
    for (name, real), ours in zip(recorded("layers").items(), layers(), strict=True):
        peaks = [max(each["forward"], each["backward"]) for each in (ours, real)]
        if peaks[0] != pytest.approx(peaks[1], rel=0.06):
            off.add(f"memory of {name.split(',')[0]}")
        if not 0.5 < sum(ours["microseconds"]) / sum(real["microseconds"]) < 2:
            off.add(f"time of {name.split(',')[0]}")
    assert {each for each in off if not each.startswith("memory of conv")} == KNOWN_TO_BE_OFF


@pytest.mark.parametrize(
    "name",
    ["autoencoder", "gpt_attention_by_hand", "gpt_odd_vocabulary", "chosen_tokens", "segmenter"],
)
def test_a_jobs_estimate(name):
    real = recorded("jobs")[name]
    ours = meshtrace.estimate(job_of("jobs.py", name, until=0), "h100-sxm").estimate
    assert ours.peak_bytes == pytest.approx(real["allocated"], rel=0.005)
    assert ours.reserved_bytes + ours.outside_bytes == pytest.approx(
        real["reserved"] + real["outside"], rel=0.02
    )
    assert ours.step_seconds == pytest.approx(real["seconds"], rel=0.25)


@pytest.mark.parametrize(("name", "fitted", "ran_out"), [("gpt", 76, 80), ("resnet", 1850, 1900)])
@pytest.mark.every(6)
def test_the_batch_at_which_memory_runs_out(name, fitted, ran_out):
    """Both of each job's sizes were tried on the H100."""
    jobs = (job_of("jobs.py", name, f"--batch={size}", until=0) for size in (fitted, ran_out))
    assert [meshtrace.estimate(each, "h100-sxm").estimate.fits for each in jobs] == [True, False]


def test_a_scaler_refuses_gradients_in_bfloat16(traced):
    text = """
        model, scaler = DDP(nn.Linear(4, 4).cuda().{}()), torch.amp.GradScaler()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            with torch.autocast("cuda"):
                scaler.scale(model(torch.randn(2, 4).cuda() + rank).sum()).backward()
            scaler.step(optimizer), scaler.update()
    """
    (error,) = traced(text.format("bfloat16")).errors
    assert error.source == "train.py:26"
    assert "not implemented for 'BFloat16'" in error.message
    assert not traced(text.format("float")).errors


@on_the_oldest_torch
def test_a_norm_in_two_dtypes_is_refused_unless_it_is_compiled(traced):
    text = """
        model = DDP({}(nn.LayerNorm(4).cuda()))
        list(losses(model, batch=lambda: torch.randn(rank + 2, 4).cuda().bfloat16()))
    """
    (error,) = traced(text.format("")).errors
    assert "native_layer_norm must have the same dtype" in error.message
    compiled = "(lambda norm: torch.compile(norm, backend='aot_eager', dynamic=True))"
    assert not traced(text.format(compiled)).errors


@pytest.mark.parametrize(
    ("dtype", "width", "is_taken"),
    [("float", 12, True), ("float", 6, False), ("double", 16, False)],
)
def test_a_grouped_product_takes_float32_in_rows_of_16_bytes(traced, dtype, width, is_taken):
    trace = traced(f"""
        experts = nn.Parameter(torch.ones(2, {width}, {width}).cuda().{dtype}())
        ends = torch.tensor([4, {width}], dtype=torch.int32).cuda()
        out = F.grouped_mm(experts[0], experts, offs=ends)
        assert (out.shape, out.dtype) == (experts[0].shape, experts.dtype)
        torch.autograd.grad(out, experts, torch.ones_like(out))
        list(losses())
    """)
    assert bool(trace.errors) is not is_taken, str(trace)
