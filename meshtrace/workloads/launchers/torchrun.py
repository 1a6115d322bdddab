"""torchrun's ranks, which also ``accelerate launch`` and ``tune run`` start through its agent."""

import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from string import Template
from typing import Any, NoReturn

import torch
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher import LaunchConfig
from torch.distributed.run import run_script_path

from meshtrace._torch import patches
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.machine.programs.hosts import BATCH, HOST, HOSTS, HOSTS_RUN, on_host, run_tasks
from meshtrace.tracing.launches import torchruns_variables
from meshtrace.workloads.launchers.claims import Claim, place_by
from meshtrace.workloads.launchers.python import Python
from meshtrace.workloads.launchers.spawning import packed_call

_PORT = 29500
Ending = Callable[[Any], NoReturn]


def taking_over_agents(own: Python, claim: Ending, fail: Ending) -> AbstractContextManager[None]:
    """Inside the block, the claims of an agent's ranks go to ``claim``, and no rank is started.

    ``own`` is what this process runs. A refusal goes to ``fail``, past torchrun's own handlers.
    """

    def checking(original: Callable[[Namespace], object]) -> object:
        def run(given: Namespace) -> object:
            if error := _refusal(str(given.nnodes), str(given.nproc_per_node)):
                fail(UsageError(error))
            logging.getLogger("torch.distributed.run").setLevel(logging.ERROR)
            return original(given)

        return run

    def launch_agent(config: LaunchConfig, entry: Any, args: list[Any], **_: object) -> NoReturn:
        if (world := config.max_nodes * config.nproc_per_node) > MAX_WORLD:
            fail(UsageError(f"the job has {world:,} ranks; the limit is {MAX_WORLD:,}"))
        if entry is run_script_path:
            entry = sys.executable
        claims, others = [], []
        for rank, variables in _ranks_of(config).items():
            local, call = rank % config.nproc_per_node, None
            if callable(entry):
                python, call = own, packed_call(entry, args, {}, config.start_method)
            elif found := Python.of_command(words := _words([entry, *args], local)):
                python = found
            else:
                others.append((words, variables))
                continue
            start = {"python": python, "cwd": os.getcwd(), "variables": os.environ | variables}
            claims.append(Claim(**start, **place_by(variables), call=call, gpus=1))  # type: ignore[arg-type]
        if claims:
            claim(claims)
        sys.exit(run_tasks(others))

    return together(
        patches.LAUNCHERS.applied_at("run.run", checking),
        patches.LAUNCHERS.applied_at("launch_agent", lambda _: launch_agent),
    )


def _refusal(nodes: str, ranks: str) -> str | None:
    if (tasks := os.getenv("SLURM_STEP_TASKS_PER_NODE", "1").partition("(")[0]) != "1":
        return f"srun starts {tasks} torchruns on each host. Give it --ntasks-per-node=1."
    sizes = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", nodes)
    if not sizes or not 0 < int(sizes[1] or sizes[2]) <= int(sizes[2]):
        return f"--nnodes takes a number from 1, or MIN:MAX; got {nodes!r}"
    is_a_number = re.fullmatch(r"[0-9]{1,9}", ranks) and int(ranks)
    if not (is_a_number or (ranks in ("gpu", "auto") and torch.cuda.is_available())):
        return f"--nproc-per-node must be a number from 1 to be traced; got {ranks!r}"
    return None


def _words(words: Sequence[object], local: int) -> list[str]:
    return [Template(str(word)).safe_substitute(local_rank=local) for word in words]


def _ranks_of(config: LaunchConfig) -> dict[int, dict[str, str]]:
    """Return the variables of this host's ranks. An elastic job is traced at its largest.

    Unless srun or the like runs an agent on each host, this one speaks for the second host too.
    """
    nodes, count = config.max_nodes, config.nproc_per_node
    hosts = {node: on_host(node, nodes) for node in range(min(nodes, HOSTS_RUN))}
    if os.environ.keys() & {HOST, BATCH} and nodes > 1:
        is_static = config.rdzv_backend == "static"
        hosts = {config.rdzv_configs["rank"] if is_static else int(os.getenv(HOST, 0)): {}}
        nodes = max(config.min_nodes, min(nodes, int(os.getenv(HOSTS, 1))))
    address, port = _master(config.rdzv_endpoint)
    shared = {
        "ROLE_NAME": config.role,
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port or _PORT),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    ranks = {}
    for node, of_the_host in hosts.items():
        for local in range(count):
            rank = node * count + local
            ranks[rank] = shared | of_the_host | torchruns_variables(nodes, count, rank)
            if config.virtual_local_rank:
                visible = os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")
                gpu = "".join(visible[local : local + 1]) or str(local)
                ranks[rank] |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": gpu}
    return ranks


def _master(endpoint: str) -> tuple[str, int]:
    """Return the first host's address. If a script has failed to find it, that does no harm."""
    try:
        return parse_rendezvous_endpoint(endpoint, _PORT)
    except ValueError:
        return "localhost", _PORT
