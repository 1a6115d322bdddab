"""Estimates of programs and jobs, against arithmetic and against torch's own counters."""

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import meshtrace
from tests.estimating import steps

MIB = 1 << 20


def whole_step(build, mesh=None, **options):
    return meshtrace.program(mesh or {"x": 1}, compile="manual", backward=False, **options)(build)


def first_kind(workload):
    trace = meshtrace.estimate(workload, "h100-sxm", [0])
    assert not trace.errors, str(trace)
    return trace.estimate.ranks[0]


def busy(kind):
    return kind.compute_seconds - kind.host_seconds


def test_the_trace_is_the_plain_one_and_the_state_is_that_of_a_second_step():
    program = whole_step(steps.fsdp, {"x": 2})
    trace = meshtrace.estimate(program, "h100-sxm", [0])
    assert msgspec.structs.replace(trace, estimate=None) == meshtrace.trace(program, [0])
    (kind,), model = trace.estimate.ranks, steps.blocks(8)
    shard = sum(each.nbytes for each in model.parameters()) // 2
    assert kind.uses["weights"] == shard
    assert kind.uses["optimizer"] == pytest.approx(2 * shard, rel=0.001)
    assert sum(kind.uses.values()) == kind.peak_bytes == max(kind.memory)
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(32, steps.WIDTH)).sum().backward()
    assert kind.flops == counter.get_total_flops()


def long_enough_to_hide_fsdp(mesh):
    return steps.training(steps.sharded(steps.blocks(), mesh), 1 << 16)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fsdp_hides_all_but_its_first_and_last_call(device):
    followed = first_kind(whole_step(long_enough_to_hide_fsdp, {"x": 2}, device=device))
    waits = {(each.phase, each.call): each.calls for each in followed.exposures}
    assert waits == {("forward", "all_gather x"): 1, ("backward", "reduce_scatter(avg) x"): 1}


@pytest.mark.sweep
def test_the_cpus_streams_are_followed_only_with_their_patch(monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "streams")
    assert not first_kind(whole_step(long_enough_to_hide_fsdp, {"x": 2}, device="cpu")).exposures


def keeping_kernels(mesh):
    norm = nn.RMSNorm(64, dtype=torch.bfloat16)

    def step(x):
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        y = norm(y)
        y = F.dropout(y)
        torch.empty(1024 * MIB)  # This puts the peak here.
        y.sum().backward()

    return step, (torch.ones(1, 8, 1024, 64, dtype=torch.bfloat16, requires_grad=True),)


def test_gpu_kernels_keep_less_for_the_backward():
    def kept(device):
        """By the line of the step: attention, the norm, and dropout. Its input is 1 MiB."""
        lines = [0, 0, 0]
        for each in first_kind(whole_step(keeping_kernels, device=device)).holders:
            line = int((each.source or ":0").rpartition(":")[2])
            if 0 <= (index := line - keeping_kernels.__code__.co_firstlineno - 4) < 3:
                lines[index] += each.bytes / MIB * (each.use == "activations")
        return lines

    assert kept("cuda") == pytest.approx([1, 0, 1.5], abs=0.1)
    attention, norm, dropout = kept("cpu")
    assert attention > 64 and norm > 2 and dropout == 2


@pytest.mark.long
def test_a_compiled_chain_of_elementwise_ops_is_one_kernel_on_a_gpu():
    def build(mesh, dynamic=False):
        chain = torch.compile(lambda x: (x.sin() * 2 + 1).cos().exp(), dynamic=dynamic)
        chain(torch.ones(9))
        return chain, (torch.ones(256 * MIB),)

    fused, plain = (first_kind(whole_step(build, device=each)) for each in ("cuda", "cpu"))
    assert (fused.peak_bytes, plain.peak_bytes) == (2 << 30, 3 << 30)
    assert busy(plain) == pytest.approx(5 * busy(fused))
    dynamic = first_kind(whole_step(lambda mesh: build(mesh, dynamic=True), device="cuda"))
    assert (dynamic.peak_bytes, busy(dynamic)) == (2 << 30, pytest.approx(busy(fused)))


def test_arithmetic_is_counted_or_named():
    def build(mesh):
        def step(a):
            torch.bmm(a[None], a[None], out_dtype=torch.float32), a.clone().addmm_(a, a)
            torch.fft.fft(a.float())

        return step, (torch.ones(64, 64, dtype=torch.bfloat16),)

    estimate = meshtrace.estimate(whole_step(build, device="cuda"), "b200").estimate
    assert estimate.ranks[0].flops == 2 * 2 * 64**3
    for words in ("arithmetic of aten._fft_r2c.default is", "no backward ran"):
        assert any(words in each for each in estimate.caveats)


def test_a_step_that_cannot_run_twice_is_told_so():
    def build(mesh):
        return next, (iter([1]),)

    trace = meshtrace.estimate(whole_step(build), "h200")
    assert trace.estimate is None and "runs the step twice" in trace.errors[0].message


JOB = """
torch.cuda.set_device(int(__import__("os").environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
data, spare = torch.randn(1 << 16, 1024), [torch.zeros(1 << 23, device="cuda"), torch.zeros(1 << 23).cuda()]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16))).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for step in range(9):
    model(data[step : step + 512].cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_job_holds_buckets_and_foreach_temporaries_but_not_its_data_set(cli, write):
    write("train.py", JOB)
    command = "--hardware a100-sxm --format json -- torchrun --nproc-per-node 2 train.py"
    estimate = cli("estimate", *command.split()).json[0]["estimate"]
    (kind,) = estimate["ranks"]
    assert {use: round(size / 64 / MIB, 1) for use, size in kind["uses"].items()} == {
        "weights": 1,
        "gradients": 1,
        "optimizer": 3,
        "activations": 0,
        "communication": 1,
        "workspace": 0.3,
        "other": 1,
    }
    assert kind["exposures"][0]["call"] == "all_reduce(sum) world"


def test_a_pipelines_stages_are_kinds_of_their_own_with_a_bubble():
    def build(mesh):
        return steps.pipeline(mesh, steps.ScheduleGPipe, rows=1 << 18, microbatches=3)

    estimate = meshtrace.estimate(whole_step(build, {"pp": 3}), "h100-sxm").estimate
    assert len(estimate.ranks) > 1
    # Three stages and three microbatches take five turns, of which each stage works in three.
    assert estimate.step_seconds / estimate.compute_seconds == pytest.approx(5 / 3, rel=0.1)
    assert all(each.bubble_seconds > estimate.exposed_seconds / 2 for each in estimate.ranks)


SWEPT = """
@meshtrace.program({"dp": 2, "tp": 2}, compile="manual", budgets=["at most 120 MiB of memory"])
def mlp(mesh):
    assert mesh["tp"].size() < 4, "there are too few heads"
    model = nn.Sequential(nn.Linear(1024, 8192), nn.Linear(8192, 1024))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return model, (torch.ones(8, 1024),)
"""


def test_a_sweep_ranks_what_fits_and_says_why_the_rest_does_not(cli, write):
    write("model.py", SWEPT)
    result = cli("estimate", "model.py", "--sweep", "--hardware", "h200", "--ranks", "0")
    rows = [" ".join(row.split()) for row in result.out.splitlines()[2:5]]
    assert result.code == 0
    assert rows[0].startswith("mlp dp=2 tp=2") and rows[0].endswith("fits")
    assert rows[1].startswith("mlp dp=4 tp=1") and '"at most 120 MiB of memory" does not' in rows[1]
    assert (
        rows[2].startswith("mlp dp=1 tp=4 - - - - - - rank-failed") and "too few heads" in rows[2]
    )
    checked = cli("trace", "model.py", "--mesh", "tp=1", "--ranks", "0", "--format", "json").json[0]
    assert [each["code"] for each in checked["findings"]] == ["budget"]
    assert "estimate" not in checked
