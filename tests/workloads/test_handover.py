"""A running script can start its own ranks, and a job's ranks share its leading imports."""

import dataclasses

import pytest

import meshtrace
from meshtrace.api.reviewing import review
from meshtrace.graph_checks.budgets.policies import Policies
from meshtrace.tracing.plans import Lazy
from meshtrace.tracing.supervisor import Supervisor
from meshtrace.workloads.launchers.commands import Command
from meshtrace.workloads.starting import launched
from tests.builders import codes
from tests.conftest import JOB_HEADER

SPAWNING = """
import os, torch, torch.distributed as dist
from meshtrace.tracing.plans import Launch
from meshtrace.workloads.launchers.handover import hand_over

def train(width):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, 1, bias=False))
    model(torch.ones(width)).backward()
    torch.optim.SGD(model.parameters()).step()

def main(words):
    width = int(words[0])  # Only the running script has this.
    if width:
        hand_over(Launch(ranks_per_node=3, argv=("spawning.py",), variables={}), lambda: train(width))
"""


def trace_spawning(width, folder):
    (folder / "spawning.py").write_text(SPAWNING)
    env = {"PYTHONPATH": str(folder)}
    command = Command(launcher=Lazy("spawning:main"), words=(width,), cwd=str(folder), env=env)
    plan = meshtrace.job("torchrun spawning.py", device="cpu")._outline().plan
    with launched(command, dataclasses.replace(plan, observers=()), print) as ranks:
        return review(Supervisor(print).run(*ranks), Policies())


def test_a_running_script_hands_its_ranks_over(tmp_path):
    trace = trace_spawning("7", tmp_path)
    assert (trace.traced_ranks, trace.findings) == ((0, 1, 2), ())
    assert [str(call) for call in trace.collectives()] == [
        "all_reduce(sum) world  f32[7] -> f32[7]"
    ]


def test_a_launcher_that_starts_no_rank_is_refused(tmp_path):
    with pytest.raises(meshtrace.UsageError, match="without starting any rank"):
        trace_spawning("0", tmp_path)


@pytest.fixture
def importing(tmp_path, monkeypatch, script):
    """Traces a job that starts by importing an installed package with this text."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)

    def trace(package, text):
        (folder / "slow.py").write_text(f"import os\nDRAWN = os.urandom(8)\n{package}")
        ending = "\ndist.all_gather_object(drawn := [None] * world, slow.DRAWN)\n"
        script(f"{ending}{text}\nlist(losses())", header="import slow\n" + JOB_HEADER)
        return meshtrace.trace(meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path))

    return trace


def test_leading_imports_run_once_and_as_on_a_rank(importing):
    package = (
        "import torch\nHAS_GPU = torch.cuda.is_available()\n"
        "from torch.cuda import current_device\nfrom safetensors.torch import save_file\n"
    )
    text = (
        "assert drawn[0] == drawn[1] and slow.HAS_GPU and slow.current_device() == rank\n"
        "slow.save_file(nn.Linear(4, 4).state_dict(), f'weights{rank}')"
    )
    assert codes(importing(package, text)) == []


def test_a_package_that_reads_its_rank_is_imported_on_each(importing):
    package = "try:\n    RANK = int(os.getenv('RANK', 0))\nexcept BaseException:\n    RANK = 0"
    assert codes(importing(package, "assert drawn[0] != drawn[1] and slow.RANK == rank")) == []
