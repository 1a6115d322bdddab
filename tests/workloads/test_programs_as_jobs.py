"""A step gives the same collectives, whether a program or a job runs it."""

import shutil

import pytest

from tests.builders import ROOT

JOB = """
import sys, torch, random_step
torch.distributed.init_process_group("nccl")
mesh = torch.distributed.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
step, arguments = random_step.build(mesh, int(sys.argv[1]))
step(*arguments)
"""


PROGRAM = """
import meshtrace, random_step

@meshtrace.program({"dp": 2, "tp": 2}, compile="manual", backward=False, device="cuda")
def step(mesh):
    return random_step.build(mesh, SEED)
"""


def calls_of_the_step(result):
    """A job alone numbers its steps, and tells its update from its backward."""
    (trace,) = result.json
    assert result.code == 0, trace["findings"]
    schedule = next(each for each in trace["schedules"] if 0 in each["ranks"])
    facts = ("kind", "axes", "reduce", "inputs", "outputs", "wait", "source", "compiled")
    calls = (call for call in schedule["collectives"] if call.get("step") != 0)
    return [[call.get(fact) for fact in facts] for call in calls]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.extra
def test_a_random_step(seed, cli, tmp_path):
    shutil.copy(ROOT / "tests/scripts/random_step.py", tmp_path)
    (tmp_path / "train.py").write_text(JOB)
    (tmp_path / "model.py").write_text(PROGRAM.replace("SEED", str(seed)))
    trace = ("trace", "--format", "json", "--ranks", "0")
    as_program = calls_of_the_step(cli(*trace, "model.py"))
    as_job = calls_of_the_step(
        cli(*trace, "--", "torchrun", "--nproc-per-node=4", "train.py", seed)
    )
    assert as_program == as_job != []
