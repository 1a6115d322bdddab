"""What a script finds when it starts, and what is said when it cannot be traced."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import meshtrace
from tests.builders import codes

SHOW = """
import json, os, sys
names = "RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS"
seen = [__name__, sys.argv[1:], os.path.realpath(sys.path[0]), *map(os.getenv, names.split())]
os.write(1, f"seen {json.dumps(seen)}\\n".encode())
"""


def seen(text):
    return sorted(json.loads(line[5:]) for line in text.splitlines() if line.startswith("seen "))


def test_a_rank_finds_what_torchrun_gives_it(cli, script):
    script(SHOW, header="")
    words = [
        "--nproc_per_node=2",
        "--role",
        "r",
        "--max-restarts",
        "1",
        "--local-addr",
        "127.0.0.1",
    ]
    words += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "-m",
        "train",
        "--steps",
        "a b",
    ]
    real = subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *words], text=True
    )
    assert seen(cli("trace", "--", "torchrun", *words).err) == seen(real) != []


def test_hosts_variables_and_loggers(traced):
    text = """
        assert [os.environ[name] for name in ("GROUP_RANK", "LOCAL_RANK")] == [*map(str, divmod(rank, 8))]
        assert (world, torch.cuda.device_count(), dist.get_backend()) == (512, 8, "nccl")
        assert [os.environ[name] for name in ("MASTER_ADDR", "WANDB_MODE", "A")] == ["head.invalid", "disabled", "1"]
        list(losses())
    """
    launch = "--nnodes 2:64 --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint head.invalid:1"
    trace = traced(text, launch, env={"A": "1", "WANDB_MODE": "online"})
    assert (trace.findings, trace.mesh, trace.traced_ranks) == (
        (),
        {"world": 512},
        (0, 7, 504, 511),
    )
    assert "A" not in os.environ


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("torchrun missing.py", "there is no script missing.py"),
        ("torchrun -m missing.train", "there is no module missing.train"),
        ("torchrnu train.py", "there is no program torchrnu"),
        ("torchrun --nnodes many train.py", "--nnodes takes a number"),
        ("torchrun --nonsense train.py", "torchrun would not accept"),
        ("torchrun --nnodes 999999 --nproc-per-node 8 train.py", "the limit is 1,048,576"),
        ("torchrun --no-python true", "has ended without starting ranks"),
        ("srun -N 2 -n 3 python train.py", "3 tasks do not divide evenly among 2 hosts"),
        ("srun -N 2 torchrun --nnodes 4 --rdzv-backend c10d train.py", "waits for 4 ranks"),
        ("srun -N 2 torchrun --nnodes 2 --node-rank 0 train.py", "Each host needs its own number"),
        ("srun -n 2 torchrun train.py", "srun starts 2 torchruns on each host"),
        ("sbatch -N 2 --wrap 'torchrun --nnodes 2 train.py'", "Start the others with srun"),
        ("sbatch train.py", "it must start with #!"),
        ("bash -c false", "has failed with status 1"),
    ],
)
def test_a_bad_command(cli, script, command, said):
    script("")
    result = cli("trace", "--", *shlex.split(command))
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1) and said in result.err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sys.exit(3)", "exited at train.py:21 with status 3"),
        ("sys.exit('no data')", "with 'no data'"),
        ("sys.exit()", "has ended without calling a model or a collective"),
        ("import mamba_ssm", "needs mamba_ssm at train.py:21, which works only with CUDA"),
        (None, "without making a process group"),
    ],
)
def test_a_script_that_does_not_train(cli, script, text, said):
    script(text) if text else script("import torch", header="")
    result = cli("trace", "--", "torchrun", "--nproc-per-node", "2", "train.py")
    assert (result.code, result.out, result.err.count("meshtrace: ")) == (
        2,
        "",
        1,
    ) and said in result.err


def test_the_scripts_own_error_has_its_own_frames(traced):
    (error,) = traced("""
        def load(): raise KeyError("lr")
        for loss in losses():
            if rank: load()
    """).findings
    assert (error.code, error.ranks, error.source) == ("rank-failed", (1,), "train.py:21")
    assert error.message.count("File ") == 2 and "KeyError: 'lr'" in error.message


def test_a_rank_that_leaves_early_is_no_healthy_job(traced):
    assert codes(traced("for loss in losses():\n    if rank: sys.exit()")) == ["rank-mismatch"]


def test_a_rank_that_hangs_is_named_alone(traced):
    (error,) = traced("while rank: pass\nlist(losses())", timeout=3).findings
    assert (error.code, error.ranks) == ("rank-timeout", (1,))


@pytest.mark.parametrize(
    "test",
    ["rank == 77", "rank % 64 == 13", "int(os.environ['LOCAL_RANK']) == 3", "8 <= rank < 16"],
)
def test_a_rank_that_the_script_sets_apart_is_traced(traced, test):
    text = f"for loss in losses():\n    if {test}: dist.barrier()"
    trace = traced(text, "--nnodes 16 --nproc-per-node 8", steps=1)
    assert len(trace.traced_ranks) <= 6 and codes(trace) == ["rank-mismatch"]


def test_listed_ranks_get_values_from_a_root_that_is_not_listed(traced):
    text = (
        "seed = [rank + 5]\ndist.broadcast_object_list(seed, 2)\nassert seed == [7]\nlist(losses())"
    )
    trace = traced(text, "--nproc-per-node 8", ranks=[5])
    assert (trace.traced_ranks, trace.findings) == ((5,), ())


def test_without_gpus(cli, script):
    script(
        "import torch\nassert not torch.cuda.is_available()\ntorch.distributed.init_process_group('nccl')",
        header="",
    )
    assert "gives it no GPU" in cli("trace", "--device", "cpu", "--", "torchrun", "train.py").err


def test_a_job_takes_only_sound_options():
    for options in ({"steps": 0}, {"device": "tpu"}, {"env": {"A": 1}}, {"budgets": ["few"]}):
        with pytest.raises(meshtrace.UsageError):
            meshtrace.job("torchrun train.py", **options)


def test_the_commands_visible_gpus_and_a_bare_local_rank(script):
    path = script(
        "assert sys.argv[1:] == [f'log-{rank}'] and world == torch.cuda.device_count() == 3\nlist(losses())"
    )
    command = [
        "CUDA_VISIBLE_DEVICES=4,5,7",
        "torchrun",
        "--nproc-per-node=gpu",
        path,
        "log-$local_rank",
    ]
    assert not meshtrace.trace(meshtrace.job(command)).findings


def test_a_forked_child_ends_with_its_own_status(traced):
    assert not traced("""
        for ending, status in (("sys.exit(3)", 3), ("1 / 0", 1), ("sys.exit()", 0)):
            if not (child := os.fork()):
                exec(ending)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
        list(losses())
    """).findings
