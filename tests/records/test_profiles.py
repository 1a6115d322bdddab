"""Kineto profiles: real ones of gloo ranks, and ones that are written as NCCL's are."""

import gzip
import json

import pytest
from pytest import approx

from tests.real_runs import on_gloo

PROFILED = """
import os, sys, torch
import torch.distributed as dist
from torch.profiler import profile, schedule

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 6))
optimizer = torch.optim.SGD(model.parameters())

def train(after=lambda: None):
    for _ in range(5):
        dist.broadcast(torch.zeros(3, dtype=torch.long), 0)
        model(torch.ones(2, 4) + dist.get_rank()).sum().backward()
        optimizer.step()
        dist.all_gather_into_tensor(torch.empty(14), torch.ones(7))
        if "more" in sys.argv:
            dist.all_reduce(torch.ones(99))
        after()

if "profile" in sys.argv:
    save = lambda done: done.export_chrome_trace(f"{sys.argv[1]}/worker{dist.get_rank()}.json.gz")
    with profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=1), on_trace_ready=save, record_shapes=True) as profiler:
        train(profiler.step)
else:
    train()
"""


@pytest.mark.long
def test_a_real_profile_equals_the_golden_of_its_job_and_no_other(cli, tmp_path):
    (script := tmp_path / "train.py").write_text(PROFILED)
    (folder := tmp_path / "profiles").mkdir()
    assert on_gloo({"job": (2, script, str(folder), "profile")})["job"]
    merged = cli("merge", folder, "-o", "real.json")
    assert merged.code == 0 and "3 collectives a step, from the profiles of ranks 0,1" in merged.out
    launch = ("--device", "cpu", "--", "torchrun", "--nproc-per-node=2", "train.py")
    assert cli("check", "--update", *launch).code == 0
    assert cli("diff", "golden_graphs/train/train.golden", "real.json").out == "no change\n"
    cli("trace", "-o", "more.json", *launch, "more")
    changed = cli("diff", "more.json", "real.json")
    assert (
        changed.code == 1 and "1 collective removed" in changed.out and "train.py:18" in changed.out
    )


def event(name, start, length, cat="cpu_op", **args):
    return {"ph": "X", "cat": cat, "name": name, "tid": 1, "ts": start, "dur": length, "args": args}


def nccl_profile(rank=0, world=2, matmul=4000.0, link=1000.0, size=4096 * 4096, group=None):
    """Two steps of a 4096-wide bf16 layer under DDP, on a batch of 32,768. Times are in µs."""
    events = []
    for step in range(2):
        start, ids = step * 20_000, [{"External id": 10 * step + n} for n in range(3)]
        shapes = {"Input Dims": [[32768, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
        call = {"Collective name": "allreduce", "dtype": "BFloat16", "Group size": world}
        call |= {"In msg nelems": size, "Out msg nelems": size, **(group or {})}
        events += [
            event(f"ProfilerStep#{step + 7}", start, 10_000, "user_annotation"),
            *(event("aten::mm", start + 10 + n, 0.5, **ids[n], **shapes) for n in range(2)),
            *(event("nvjet_tst", start + 20, matmul, "kernel", **ids[n]) for n in range(2)),
            event("autograd::engine::evaluate_function: X", start + 30, 50),
            event("record_param_comms", start + 40, 5, **ids[2], **call),
            event("record_param_comms", start + 50, 5, **{"Collective name": "wait"}),
            event("ncclDevKernel_AllReduce", start + 90, link * (1 + step), "kernel", **ids[2]),
        ]
    gpu = {"name": "NVIDIA H100 80GB HBM3", "totalGlobalMem": 85028372480, "computeMajor": 9}
    info = {"rank": rank, "world_size": world}
    return {
        "schemaVersion": 1,
        "deviceProperties": [gpu],
        "distributedInfo": info,
        "traceEvents": events,
    }


def test_plain_and_gzipped_profiles_and_a_group_whose_list_is_cut_short(cli, tmp_path):
    group = {
        "Group size": 64,
        "Process Group Ranks": "[1, 3, ..., 127]",
        "Global rank start": 1,
        "Global rank stride": 2,
    }
    texts = [json.dumps(nccl_profile(rank, 128, group=group)) for rank in (1, 3)]
    (tmp_path / "a.pt.trace.json").write_text(texts[0], encoding="utf-8-sig")
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(texts[1].encode()))
    (tmp_path / "config.json").write_text("{}")
    (schedule,) = cli("merge", ".", "-o", "t.json", "--format", "json").json[0]["schedules"]
    assert (schedule["ranks"], schedule["steps"]) == ([1, 3], 2)
    calls = [
        (c["step"], c["phase"], c["kind"], c["ranks"], c["inputs"]) for c in schedule["collectives"]
    ]
    tensors = [{"dtype": "bfloat16", "shape": [4096 * 4096]}]
    assert calls == [(n, "backward", "all_reduce", list(range(1, 128, 2)), tensors) for n in (1, 2)]
    assert cli("merge", ".", "-o", "a.pt.trace.json").code == 2


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (json.dumps(nccl_profile(0)), "both of rank 0"),
        (json.dumps(nccl_profile(1, 4)), "different sizes"),
        (json.dumps(nccl_profile(1))[:-99], "b.json: not a profile"),
        (json.dumps(nccl_profile(5)), "outside the world"),
        (json.dumps(nccl_profile(1, size=-1)), "is not a shape"),
        ('{"traceEvents": []}', "it has no ops"),
    ],
    ids=range(6),
)
def test_bad_profiles(cli, tmp_path, second, words):
    (tmp_path / "a.json").write_text(json.dumps(nccl_profile()))
    (tmp_path / "b.json").write_text(second)
    result = cli("merge", ".", "-o", "t.json")
    assert result.code == 2 and words in result.err


JOB = """
    model = DDP(nn.Linear(4096, 4096, bias=False).to("cuda", torch.bfloat16))
    list(losses(model, batch=lambda: torch.empty(int(sys.argv[1]), 4096, device="cuda", dtype=torch.bfloat16)))
"""


def test_a_profiles_rates_replace_ours_and_the_error_is_told(cli, script, tmp_path):
    script(JOB)
    (tmp_path / "p.json").write_text(json.dumps(nccl_profile()))

    def estimate(batch, *flags):
        launch = ("--", "torchrun", "--nproc-per-node=2", "train.py", batch)
        return cli(
            "estimate", *flags, "--calibrate", "p.json", "--ranks", 0, "--format", "json", *launch
        )

    same, other = (estimate(batch).json[0]["estimate"] for batch in (32768, 65536))
    assert same["hardware"] == "h100-sxm" and "Its step took 10.0 ms" in same["accuracy"]
    assert "for matmuls" in other["accuracy"] and "not this job's" in other["accuracy"]
    for found, seconds in ((same, 0.008), (other, 0.016)):
        (kind,) = found["ranks"]
        assert kind["seconds_by_kernel"][0] == {
            "name": "matmul",
            "amount": approx(seconds, rel=0.05),
        }
        assert kind["communication_seconds"] == approx(0.001, rel=0.1)
    wrong = estimate(8, "--hardware", "a100-sxm")
    assert wrong.code == 2 and "was taken on 'NVIDIA H100 80GB HBM3'" in wrong.err


def test_the_links_of_another_jobs_profile_are_those_of_a_full_host(cli, script, tmp_path):
    script(JOB)
    (tmp_path / "p.json").write_text(json.dumps(nccl_profile(world=8)))
    launch = ("--", "torchrun", "--nproc-per-node=2", "train.py", 8)
    text = " ".join(cli("estimate", "--calibrate", "p.json", "--ranks", 0, *launch).out.split())
    assert "on NVLink" in text and "between hosts" not in text
