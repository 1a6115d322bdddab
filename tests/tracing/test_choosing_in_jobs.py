"""Which ranks of a job are traced: one of each kind, and no more than that."""

import ast
import random

import pytest

import meshtrace
from tests.builders import codes
from tests.real_runs import SCRIPTS

WAYS = [
    node.name
    for node in ast.parse((SCRIPTS / "ways_to_test_a_rank.py").read_text()).body
    if isinstance(node, ast.FunctionDef)
]
PACKAGE = """
import torch.distributed as dist

def run(callback):
    if dist.get_rank() == 51:
        callback()
"""


@pytest.mark.long
@pytest.mark.parametrize("kind", ["python_", "torch_"])
def test_each_way_of_testing_a_rank_adds_that_rank(kind, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "trainer_package.py").write_text(PACKAGE)
    launch = ["torchrun", "--nnodes=16", "--nproc-per-node=8"]
    command = [*launch, SCRIPTS / "ways_to_test_a_rank.py", kind]
    job = meshtrace.job(command, device="cpu", env={"PYTHONPATH": str(packages)})
    trace = meshtrace.trace(job)
    wanted = {int(name.split("_")[-1]) for name in WAYS if name.startswith(kind)}
    assert wanted <= set(trace.traced_ranks) and not trace.findings, str(trace)


def test_seeds_shards_and_logs_by_rank_add_no_rank(traced):
    text = """
        torch.manual_seed(1234 + rank)
        files = [f"part-{n}" for n in range(1024)][rank::world]
        for loss in losses(steps=3):
            if rank == 0:
                print(f"rank {rank} read {files[0]}")
    """
    trace = traced(text, "--nnodes 64 --nproc-per-node 8")
    assert trace.traced_ranks == (0, 7, 504, 511) and not trace.findings


def test_a_test_that_cannot_be_worked_out_is_said_or_settled_by_all_ranks(traced):
    text = """
        import zlib
        for loss in losses(steps=1):
            if zlib.crc32(bytes(rank)) % 5 == 0:
                print("odd")
    """
    (warning,) = traced(text, "--nnodes 4 --nproc-per-node 8").findings
    assert warning.code == "ranks-sampled" and warning.source == "train.py:23"
    small = traced(text, "--nproc-per-node 6")
    assert len(small.traced_ranks) == 6 and not small.findings


def random_test(draw, world, depth=2):
    """Python's text for a test of the rank."""
    if depth and draw.random() < 0.5:
        first, second = (random_test(draw, world, depth - 1) for _ in range(2))
        return draw.choice(["({} and {})", "({} or {})", "({} and not {})"]).format(first, second)
    a, b, small = draw.randrange(world), draw.randrange(world), draw.randrange(2, 7)
    number = draw.choice(["rank", "dist.get_rank()", "state.index", "shifted(rank, 3)", "local"])
    forms = [
        f"{number} == {a}",
        f"{number} % {small} == {a % small}",
        f"{number} // {small} == {a // small}",
        f"{min(a, b)} < {number} <= {min(a, b) + 2}",
        f"{number} in ({a}, {b})",
        f"{number} in range({a}, {a + 2})",
        f"{{{a}: True}}.get({number})",
        f"str({number}).endswith('{small}')",
    ]
    return draw.choice(forms)


NUMBERS = """
import types
state, local = types.SimpleNamespace(), int(os.environ["LOCAL_RANK"])
state.index = rank

def shifted(number, by):
    return (number + by) % world
"""


def outcomes(test, rank, world):
    """The test's result by brute force, with no torch."""
    names = {"rank": rank, "world": world}
    names["os"] = type("os", (), {"environ": {"LOCAL_RANK": rank % 4}})
    names["dist"] = type("dist", (), {"get_rank": lambda: rank})
    exec(f"{NUMBERS}\nresult = {test}", names)
    return bool(names["result"])


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.stacks) for n in (1, 2))])
@pytest.mark.extra
def test_random_tests_go_each_way_on_some_traced_rank(seed, traced):
    tests = [random_test(draw, 128) for draw in [random.Random(seed)] * 10]
    text = NUMBERS + "".join(f"if {test}:\n    pass\n" for test in tests) + "next(losses())"
    trace = traced(text, "--nnodes 32 --nproc-per-node 4")
    assert not trace.findings and len(trace.traced_ranks) <= 4 + 2 * len(tests)
    for test in tests:
        seen = {outcomes(test, rank, 128) for rank in trace.traced_ranks}
        assert seen == {outcomes(test, rank, 128) for rank in range(128)}, test


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.stacks) for n in (1, 2))])
@pytest.mark.extra
def test_auto_gives_the_verdict_of_all_ranks_on_a_random_script(seed, traced):
    draw, launch = random.Random(seed), "--nnodes 5 --nproc-per-node 4"
    while any(outcomes(test := random_test(draw, 20), n, 20) for n in (0, 3, 16, 19)):
        pass  # The first four ranks would show this one.
    text = f"{NUMBERS}\nnext(losses())\nif {test}:\n    dist.barrier()"
    auto, everyone = traced(text, launch), traced(text, launch, "all")
    is_wrong = any(outcomes(test, rank, 20) for rank in range(20))
    assert codes(auto) == codes(everyone) == ["rank-mismatch"] * is_wrong
    assert len(auto.traced_ranks) < 8


@pytest.mark.stacks
def test_a_pipeline_of_64_stages(traced):
    text = """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        part = nn.Linear(4, 4).cuda()
        stage = PipelineStage(part, rank, world, torch.device("cuda", torch.cuda.current_device()))
        schedule = ScheduleGPipe(stage, n_microbatches=1, loss_fn=F.mse_loss)
        x = torch.ones(2, 4, device="cuda")
        schedule.step(*[x][: rank == 0], target=x)
        torch.optim.SGD(part.parameters()).step()
    """
    trace = traced(text, "--nnodes 8 --nproc-per-node 8")
    assert len(trace.traced_ranks) == 64 and not trace.findings
