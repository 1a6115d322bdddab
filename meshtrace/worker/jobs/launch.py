"""Reading a launch command with torch's own parser, and giving a rank what torchrun would."""

import contextlib
import importlib
import importlib.util
import io
import os
import random
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch

from meshtrace._torch.frames import name_sources_from
from meshtrace.errors import UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.simulation.gpus import GPUS_PER_HOST
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.tasks import Launch, ReadLaunch
from meshtrace.worker.workloads import Command

_PORT = "29500"
#: It is far from any that a script would choose.
_FIRST_SEED = 0x5EED_0000


@perform.register
def read_launch(task: ReadLaunch, process: Process) -> Launch:
    """The loader also moves to the job's folder and takes its variables, for its ranks."""
    command = task.command
    name_sources_from(os.getcwd())
    try:
        os.chdir(command.cwd)
    except OSError as error:
        raise UsageError(f"the job cannot run in {command.cwd}: {error.strerror}") from None
    os.environ.update(command.env)
    given = _parse(command.launcher or "torch.distributed.run", command.words)
    if given.no_python:
        raise UsageError("--no-python starts a program that is not Python, which cannot be traced")
    nodes, ranks_per_node = _nodes(given.nnodes), _ranks_per_node(given.nproc_per_node, command)
    if nodes * ranks_per_node > MAX_WORLD:
        raise UsageError(
            f"the job has {nodes * ranks_per_node:,} ranks; the limit is {MAX_WORLD:,}"
        )
    paths = command.env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = map(os.path.abspath, filter(None, paths))
    return Launch(
        script=_script(given),
        is_module=given.module,
        arguments=tuple(given.training_script_args),
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        environment=_shared_variables(given) if command.launcher else {},
        hides_other_gpus=getattr(given, "virtual_local_rank", False),
        passes_local_rank=not getattr(given, "use_env", True),
    )


def _parse(launcher: str, words: Sequence[str]) -> Namespace:
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
            return importlib.import_module(launcher).parse_args(list(words))
    except SystemExit:
        reason = said.getvalue().rpartition("error: ")[2] if "error: " in said.getvalue() else ""
        reason = reason.strip().replace(", training_script_args", "") or "it starts no script"
        raise UsageError(f"torchrun would not accept `{shlex.join(words)}`: {reason}") from None


def _nodes(text: str) -> int:
    """An elastic job is traced at its largest."""
    sizes = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text)
    if not sizes or not 0 < int(sizes[1] or sizes[2]) <= int(sizes[2]):
        raise UsageError(f"--nnodes takes a number from 1, or MIN:MAX; got {text!r}")
    return int(sizes[2])


def _ranks_per_node(text: str, command: Command) -> int:
    if text in ("gpu", "auto") and command.device == "cuda":
        return GPUS_PER_HOST
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise UsageError(f"--nproc-per-node must be a number from 1 to be traced; got {text!r}")
    return int(text)


def _script(given: Namespace) -> str:
    """As Python does, this also puts the script's folder first on the import path."""
    name = given.training_script
    if not given.module:
        if not Path(name).exists():
            raise UsageError(f"there is no script {name} in {os.getcwd()}")
        sys.path.insert(0, str(Path(name).resolve().parent))
        return os.path.abspath(name)
    sys.path.insert(0, os.getcwd())
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise UsageError(f"there is no module {name}, in {os.getcwd()} or installed")
    return name


def _shared_variables(given: Namespace) -> dict[str, str]:
    host, port = given.master_addr, str(given.master_port or _PORT)
    if given.rdzv_endpoint and not given.standalone:
        endpoint = re.fullmatch(r"\[?(.*?)\]?(?::([0-9]+))?", given.rdzv_endpoint)
        host, port = (endpoint[1], endpoint[2] or port) if endpoint else (host, port)
    return {
        "ROLE_NAME": given.role,
        "MASTER_ADDR": host,
        "MASTER_PORT": port if int(port) else _PORT,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": str(given.max_restarts),
        "TORCHELASTIC_RUN_ID": given.rdzv_id,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def become_rank(launch: Launch, rank: int) -> None:
    """Set the variables and the arguments. Each process of a real job has seeds of its own."""
    for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
        seed(_FIRST_SEED + rank)
    node, local = divmod(rank, launch.ranks_per_node)
    own = {
        "WORLD_SIZE": launch.world_size,
        "ROLE_WORLD_SIZE": launch.world_size,
        "LOCAL_WORLD_SIZE": launch.ranks_per_node,
        "GROUP_WORLD_SIZE": launch.nodes,
        "RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": node,
        "LOCAL_RANK": 0 if launch.hides_other_gpus else local,
    }
    if launch.environment:
        os.environ.update(launch.environment | {name: str(value) for name, value in own.items()})
    arguments = [word.replace("${local_rank}", str(local)) for word in launch.arguments]
    sys.argv[:] = [launch.script, *[f"--local-rank={local}"] * launch.passes_local_rank, *arguments]
