import json
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import meshtrace
from meshtrace.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

HEADER = """\
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import *
from torch.distributed.tensor.parallel import *
import meshtrace
"""


#: The folders in which nearly every test starts ranks.
SLOW = {
    "capture",
    "cli",
    "exporting",
    "loop_checks",
    "machine",
    "tracing",
    "verifying",
    "workloads",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a slow test with four cases or more, `make test` runs every third."""
    cases = defaultdict(list)
    for item in (each for each in items if not each.get_closest_marker("stacks")):
        cases[item.nodeid.partition("[")[0]].append(item)
    for name, own in cases.items():
        is_slow = SLOW.intersection(name.split("/")[1:2]) and len(own) >= 4
        given = own[0].get_closest_marker("every")
        stride = given.args[0] if given else 3 if is_slow else 1
        for item in (each for number, each in enumerate(own) if number % stride):
            item.add_marker("extra")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def not_on_github(monkeypatch):
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs the command in an empty folder. It is in this process, to share the warm server."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["meshtrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a program file. Its own text starts on line 7, after the usual imports."""

    def write(name, text):
        path = Path(tmp_path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(text).lstrip("\n"))
        return path

    return write


@pytest.fixture(scope="module")
def mesh():
    """Rank 0 of a fake pp=2 dp=2 tp=2 mesh in this process, for tests that move no data."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield dist.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    dist.destroy_process_group()


#: A script's own text starts on line 21.
JOB_HEADER = """\
import os, sys, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)

def losses(model=None, steps=9, batch=lambda: torch.randn(2, 4, device="cuda") + rank):
    model = model or DDP(nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        (loss := model(batch()).sum()).backward()
        optimizer.step()
        yield loss.detach()
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py", header=JOB_HEADER):
        (tmp_path / name).write_text(header + textwrap.dedent(text).lstrip("\n"))
        return tmp_path / name

    return write


@pytest.fixture
def installed(tmp_path):
    """Puts a script's text into an installed package, and returns a script that runs it."""

    def install(text):
        (folder := tmp_path / "site-packages").mkdir(exist_ok=True)
        name = f"trainer{len(list(folder.iterdir()))}"  # Bytecode may miss a quick rewrite.
        (folder / f"{name}.py").write_text(f"import torch\nfrom torch import nn\n{text}")
        return f"sys.path.append({str(folder)!r})\nimport {name}"

    return install


@pytest.fixture
def traced(script, tmp_path, monkeypatch):
    """Traces a script on two ranks, or as `launch` says."""
    monkeypatch.chdir(tmp_path)

    def trace(text, launch="--nproc-per-node 2", ranks="auto", timeout=None, **options):
        script(text)
        job = meshtrace.job(f"torchrun {launch} train.py", cwd=tmp_path, **options)
        return meshtrace.trace(job, ranks, timeout=timeout)

    return trace
