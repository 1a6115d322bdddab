"""torchrun: its command is read with torch's own parser, and its ranks get what it would give."""

import contextlib
import importlib
import importlib.util
import io
import os
import re
import runpy
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from meshtrace.errors import UsageError
from meshtrace.machine.specs import GPUS_PER_HOST
from meshtrace.tracing.plans import Launch
from meshtrace.workloads.launchers.handover import hand_over

_PORT = "29500"


def torchrun(words: Sequence[str], *, module: str | None, has_gpus: bool) -> NoReturn:
    """Read a torchrun command, and hand its ranks over.

    ``module`` is the one of torch's that reads the words. None stands for plain Python.
    """
    given = _parse(module or "torch.distributed.run", words)
    if given.no_python:
        raise UsageError("--no-python starts a program that is not Python, which cannot be traced")
    nodes, ranks_per_node = _nodes(given.nnodes), _ranks_per_node(given.nproc_per_node, has_gpus)
    script = _script(given)
    launch = Launch(
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        argv=(script, *given.training_script_args),
        variables=_shared_variables(given) if module else None,
        hides_other_gpus=getattr(given, "virtual_local_rank", False),
        passes_local_rank=not getattr(given, "use_env", True),
    )
    if given.module:
        hand_over(launch, partial(runpy.run_module, script, None, "__main__", alter_sys=True))
    hand_over(launch, partial(runpy.run_path, script, run_name="__main__"))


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
    """Return the number of hosts. An elastic job is traced at its largest."""
    sizes = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text)
    if not sizes or not 0 < int(sizes[1] or sizes[2]) <= int(sizes[2]):
        raise UsageError(f"--nnodes takes a number from 1, or MIN:MAX; got {text!r}")
    return int(sizes[2])


def _ranks_per_node(text: str, has_gpus: bool) -> int:
    if text in ("gpu", "auto") and has_gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return len(list(filter(str.strip, visible))) or GPUS_PER_HOST
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise UsageError(f"--nproc-per-node must be a number from 1 to be traced; got {text!r}")
    return int(text)


def _script(given: Namespace) -> str:
    """Return the script's path or the module's name, and put its folder on the import path."""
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
