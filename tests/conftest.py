import json
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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

    from meshtrace.simulation.peers import make_mesh

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield make_mesh({"pp": 2, "dp": 2, "tp": 2})
    dist.destroy_process_group()
