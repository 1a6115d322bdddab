import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import meshtrace
from tests.builders import ROOT

SAMPLE = ROOT / "tests/samples/record-1"
JOB = """
import os
from torch.distributed.device_mesh import init_device_mesh
from examples.basics import parallel_mlp

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
torch.manual_seed(0)
model, x = torch.compile(parallel_mlp(mesh), backend="aot_eager"), torch.randn(4, 8)

def step():
    before = mesh.get_group()._get_sequence_number_for_group()
    y = model(given := x.clone().requires_grad_())
    y.sum().backward()
    return y.tolist(), given.grad.tolist(), mesh.get_group()._get_sequence_number_for_group() - before

with meshtrace.record("good", mesh, name="tp_mlp"):
    recorded = step()
assert recorded == step()

with meshtrace.record("crashed", mesh):
    dist.barrier()
    if dist.get_rank() == 1:
        __import__("time").sleep(1)
        os.kill(os.getpid(), 9)
    dist.all_reduce(x)
"""


@pytest.mark.extra
def test_a_job_under_torchrun(cli, write):
    write("basics.py", JOB)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(ROOT)}
    job = subprocess.run(
        [sys.executable, *launch.split(), "basics.py"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert Path("crashed/rank-00001.jsonl").exists(), job.stderr

    assert cli("merge", "good", "-o", "good.json").code == 0
    (schedule,) = cli("trace", "good.json", "--format", "json").json[0]["schedules"]
    assert schedule["ranks"] == [0, 1] and all(call["compiled"] for call in schedule["collectives"])
    cli("trace", f"{ROOT}/examples/basics.py::tp_mlp", "--mesh", "dp=1", "-o", "fake.json")
    assert (
        cli("diff", "fake.json", "good.json").out
        == "golden-changed  tp_mlp: the mesh changed from dp=1 tp=2 to tp=2\n"
    )
    assert cli("check", "good.json", "--update").code == cli("check", "good.json").code == 0

    crashed = cli("merge", "crashed", "-o", "crashed.json")
    assert crashed.code == 1 and "rank 1 crashed, hung or was stopped" in crashed.out
    schedules = cli("trace", "crashed.json", "--format", "json").json[0]["schedules"]
    assert [[c["kind"] for c in s["collectives"]] for s in schedules] == [
        ["barrier", "all_reduce"],
        ["barrier"],
    ]


@pytest.fixture
def records(cli):
    return Path(shutil.copytree(SAMPLE, "records"))


def test_the_sample_of_format_1_merges_whole(cli, records):
    (trace,) = cli("merge", records, "-o", "t.json", "--format", "json").json
    assert [c["phase"] for c in trace["schedules"][0]["collectives"]] == ["forward", "backward"]
    assert (trace["traced_ranks"], trace["findings"]) == ([0, 1], [])


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        (lambda text: "", 1, "rank 1 left no record"),
        (lambda text: text[:-8], 1, "rank 1 crashed, hung"),
        (lambda text: text.replace("\n", "\r\n"), 0, "ok"),
        (lambda text: text.replace('"sum"', '"max"'), 1, "rank-mismatch"),
        (lambda text: text.replace('"call"', "call", 1), 2, "rank-00001.jsonl:3: damaged"),
        (lambda text: text.replace('"format":1', '"format":2'), 2, "newer than this meshtrace"),
        (lambda text: text.replace('"tp_mlp"', '"other"'), 2, "from different runs"),
        (lambda text: text.replace('"rank":1', '"rank":0'), 2, "both of rank 0"),
    ],
)
def test_imperfect_records(cli, records, edit, code, words):
    file = records / "rank-00001.jsonl"
    file.write_text(edit(file.read_text()), newline="")
    result = cli("merge", records, "-o", "t.json")
    assert result.code == code and words in result.out + result.err


def test_coalesced_sends_are_waited_for(cli, tmp_path):
    def job(mesh):
        peer = 1 - dist.get_rank()
        with meshtrace.record(tmp_path / "records", mesh):
            ops = [dist.P2POp(op, torch.ones(2), peer) for op in (dist.isend, dist.irecv)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()

    meshtrace.run(job, {"pp": 2})
    (trace,) = cli("merge", "records", "-o", "t.json", "--format", "json").json
    calls = trace["schedules"][0]["collectives"]
    assert [(c["batch"], c["wait"]) for c in calls] == [("starts", 1), ("joins", 0)]
    assert trace["findings"] == []


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_restart_keeps_the_record_of_the_crash(cli, tmp_path, is_counted):
    def job(mesh, attempt):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * is_counted)
        with meshtrace.record(tmp_path / "records", mesh):
            dist.barrier() if attempt else os._exit(1)

    with pytest.raises(meshtrace.RankError):
        meshtrace.run(lambda mesh: job(mesh, 0), {"dp": 1})
    crash = Path("records/rank-00000.jsonl").read_bytes()
    meshtrace.run(lambda mesh: job(mesh, 1), {"dp": 1})
    kept = "records/rank-00000.jsonl" if is_counted else "records/rank-00000.jsonl.1"
    assert Path(kept).read_bytes() == crash
    assert cli("merge", "records", "-o", "t.json").code == is_counted
    assert cli("merge", "records/restart-1" if is_counted else "records", "-o", "t.json").code == 0
