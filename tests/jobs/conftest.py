import textwrap

import pytest

import meshtrace

#: A script's own text starts on line 21.
HEADER = """\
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

def losses(model=None, steps=9, batch=lambda: torch.randn(2, 4, device="cuda")):
    model = model or DDP(nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        (loss := model(batch()).sum()).backward()
        optimizer.step()
        yield loss.detach()
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py", header=HEADER):
        (tmp_path / name).write_text(header + textwrap.dedent(text).lstrip("\n"))
        return tmp_path / name

    return write


@pytest.fixture
def traced(script, tmp_path, monkeypatch):
    """Traces a script on two ranks, or as `launch` says."""
    monkeypatch.chdir(tmp_path)

    def trace(text, launch="--nproc-per-node 2", ranks="auto", timeout=None, **options):
        script(text)
        job = meshtrace.job(f"torchrun {launch} train.py", cwd=tmp_path, **options)
        return meshtrace.trace(job, ranks, timeout=timeout)

    return trace
