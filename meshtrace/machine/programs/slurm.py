"""Slurm's commands, for a cluster that always has the hosts which a job asks for.

The options and variables are those of sbatch(1) and srun(1).
"""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from meshtrace.errors import UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.machine.programs.hosts import BATCH, HOSTS_RUN, host_names, on_host, run_tasks
from meshtrace.machine.programs.options import split_options
from meshtrace.machine.specs import GPUS_PER_HOST

#: It is set while a launch command runs. A job that a rank submits is not run.
LAUNCHING = "MESHTRACE_LAUNCHING"
_JOB = "1000"
_SWITCHES = """
    E H I K O Q V X Z h k l s u v container-mount-home container-readonly container-remap-root
    container-writable container-entrypoint contiguous disable-status exact exclusive get-user-env
    hold ignore-pbs immediate kill-on-bad-exit label nice no-allocate no-container-entrypoint
    no-container-mount-home no-container-remap-root no-kill no-requeue no-shell overcommit overlap
    oversubscribe parsable preserve-env propagate pty quiet quit-on-interrupt reboot requeue
    spread-job test-only unbuffered use-min-nodes verbose whole x11
""".split()  # noqa: SIM905
_OTHER_NAMES = {
    "N": "nodes",
    "n": "ntasks",
    "c": "cpus-per-task",
    "G": "gpus",
    "w": "nodelist",
    "J": "job-name",
    "D": "chdir",
    "a": "array",
    "tasks-per-node": "ntasks-per-node",
}
#: The variables through which srun learns the options of its allocation.
_INHERITED = {
    "nodes": "SLURM_JOB_NUM_NODES",
    "nodelist": "SLURM_JOB_NODELIST",
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "gpus-per-node": "SLURM_GPUS_ON_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "job-name": "SLURM_JOB_NAME",
}


class _Shape(NamedTuple):
    nodes: int
    #: Both are for one host.
    tasks: int
    gpus: int


def _read(words: Sequence[str], *more_switches: str) -> tuple[dict[str, str], list[str]]:
    options, rest = split_options(words, {*_SWITCHES, *more_switches})
    return {_OTHER_NAMES.get(name, name): value for name, value in options.items()}, rest


def _count(options: Mapping[str, str], name: str) -> int:
    """Return an option's last number, as in ``h100:8`` or ``2-4``, or 0 if it is not given."""
    if name not in options:
        return 0
    found = re.fullmatch(r"(?:.*[:-])?([0-9]{1,9})", options[name])
    if not found or int(found[1]) > MAX_WORLD:
        raise UsageError(
            f"Slurm's --{name} takes a number up to {MAX_WORLD:,}; got {options[name]!r}"
        )
    return int(found[1])


def _shape(options: Mapping[str, str]) -> _Shape:
    tasks, on_each, gpus = (_count(options, n) for n in ("ntasks", "ntasks-per-node", "gpus"))
    per_task = _count(options, "gpus-per-task")
    gres = re.search(r"\bgpu(?::[^:,]*?)??(?::(\d+))?(?:,|$)", options.get("gres", ""))
    per_node = int(gres[1] or 1) if gres else _count(options, "gpus-per-node")
    room = per_node or GPUS_PER_HOST
    if per_gpu := _count(options, "ntasks-per-gpu"):
        tasks, on_each = tasks or per_gpu * gpus, on_each or per_gpu * per_node
    nodes = _count(options, "nodes") or len(host_names(options.get("nodelist", "")))
    nodes = nodes or max(
        1, -(-gpus // room), -(-tasks // (on_each or max(room // (per_task or 1), 1)))
    )
    nodes = min(nodes, tasks or nodes)
    if tasks % nodes:
        raise UsageError(
            f"{tasks} tasks do not divide evenly among {nodes} hosts, as a trace needs"
        )
    on_each = tasks // nodes or on_each or (gpus // nodes // per_task if per_task else 0) or 1
    return _Shape(nodes, on_each, per_node or gpus // nodes or per_task * on_each or room)


def _hostlist(options: Mapping[str, str], nodes: int) -> str:
    if len(names := host_names(options.get("nodelist", ""))) >= nodes:
        return ",".join(names[:nodes]) if len(names) > nodes else options["nodelist"]
    width = max(len(str(nodes)), 3)
    return f"node[{1:0{width}}-{nodes:0{width}}]" if nodes > 1 else "node001"


def _repeated(count: int, nodes: int) -> str:
    return f"{count}(x{nodes})" if nodes > 1 else str(count)


def _of_the_job(options: Mapping[str, str], name: str) -> dict[str, str]:
    """Return the variables of an allocation, as its first host has them."""
    nodes, tasks, gpus = _shape(options)
    hostlist, devices = _hostlist(options, nodes), ",".join(map(str, range(gpus)))
    cpus = tasks * (_count(options, "cpus-per-task") or 1)
    values: dict[str, object] = {
        **dict.fromkeys(("JOB_ID", "JOBID"), _JOB),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), nodes),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), hostlist),
        **dict.fromkeys(("NODEID", "PROCID", "LOCALID"), 0),
        "JOB_NAME": options.get("job-name", os.path.basename(name)),
        "JOB_PARTITION": options.get("partition", options.get("p", "gpu")),
        "CLUSTER_NAME": "cluster",
        "SUBMIT_DIR": os.getcwd(),
        "TASKS_PER_NODE": _repeated(tasks, nodes),
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": _repeated(cpus, nodes),
        "GPUS_ON_NODE": gpus,
        "JOB_GPUS": devices,
    }
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        values |= dict.fromkeys(("NTASKS", "NPROCS"), nodes * tasks)
    for option in ("ntasks-per-node", "cpus-per-task", "gpus", "gpus-per-node", "gpus-per-task"):
        values |= {option.upper().replace("-", "_"): options[option]} if option in options else {}
    if first := re.match(r"\d+", options.get("array", "")):
        values |= {"ARRAY_JOB_ID": _JOB, "ARRAY_TASK_ID": first[0]}
    variables = {f"SLURM_{name}": str(value) for name, value in values.items()}
    return variables | {"SLURMD_NODENAME": host_names(hostlist)[0], "CUDA_VISIBLE_DEVICES": devices}


def _prepare(options: Mapping[str, str]) -> None:
    pairs = (each.partition("=") for each in options.get("export", "").split(","))
    os.environ.update({name: value for name, is_set, value in pairs if is_set})
    try:
        os.chdir(options.get("chdir", "."))
    except OSError as error:
        raise UsageError(f"Slurm's --chdir names {error.filename}: {error.strerror}") from None


def sbatch(words: Sequence[str]) -> int:
    given, command = _read(words, "W", "wait")
    if LAUNCHING in os.environ:
        text = f"#!/bin/sh\n{given['wrap']}" if "wrap" in given else _batch_script(command)
        options = _read(_directives(text), "W", "wait")[0] | given
        name, shell = command[0] if command else "sbatch", text.partition("\n")[0][2:].split()
        variables = _of_the_job(options, name)
        program = [os.path.abspath(name), *command[1:]] if command else ["-c", text]
        _prepare(options)
        if status := run_tasks([([*shell, *program], variables | {BATCH: "1"})]):
            return status
    print(_JOB if "parsable" in given else f"Submitted batch job {_JOB}")
    return 0


def _batch_script(command: Sequence[str]) -> str:
    name = command[0] if command else "/dev/stdin"
    try:
        text = os.fsdecode(Path(name).read_bytes())
    except OSError as error:
        raise UsageError(f"sbatch cannot open {name}: {error.strerror}") from None
    if not text.startswith("#!"):
        raise UsageError(f"sbatch would refuse {name}: it must start with #! and an interpreter")
    if "\r\n" in text:
        raise UsageError(f"sbatch would refuse {name}: it has Windows line breaks (CRLF)")
    return text


def _directives(script: str) -> list[str]:
    """Return the words of the #SBATCH lines. Slurm reads none after the first command."""
    words = []
    for line in script.splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        try:
            own = shlex.split(line[7:], comments=True) if line.startswith("#SBATCH") else []
        except ValueError as error:
            raise UsageError(f"sbatch cannot read the line {line!r}: {error}") from None
        if rest := _read(own, "W", "wait")[1]:
            raise UsageError(f"sbatch would refuse the line {line!r}: {rest[0]!r} is no option")
        words += own
    return words


def salloc(words: Sequence[str]) -> int:
    options, command = _read(words)
    return run_tasks([(command, _of_the_job(options, command[0]))]) if command else 0


def srun(words: Sequence[str]) -> int:
    given, command = _read(words)
    if not command:
        raise UsageError("srun was given no command")
    options = {
        option: os.environ[name] for option, name in _INHERITED.items() if name in os.environ
    }
    if given.keys() & {"nodes", "ntasks-per-node"} and (
        "ntasks-per-node" in given | options or _count(given, "nodes") != _count(options, "nodes")
    ):
        options.pop("ntasks", None)
    if "nodelist" in given:
        options.pop("nodes", None)
    options |= given
    nodes, tasks, gpus = _shape(options)
    job = _of_the_job(options, command[0])
    if "SLURM_JOB_ID" in os.environ:
        job = {name: value for name, value in job.items() if "NODES" in name or "TASKS" in name}
    hostlist, per_task = _hostlist(options, nodes), _count(options, "gpus-per-task")
    names = host_names(hostlist)

    def variables(node: int, local: int) -> dict[str, str]:
        values = {
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), nodes * tasks),
            **dict.fromkeys(("STEP_ID", "STEPID"), 0),
            "PROCID": node * tasks + local,
            "LOCALID": local,
            "NODEID": node,
            "STEP_NUM_NODES": nodes,
            "STEP_NODELIST": hostlist,
            "STEP_TASKS_PER_NODE": _repeated(tasks, nodes),
            "STEP_GPUS": ",".join(map(str, range(gpus))),
            "GTIDS": ",".join(str(node * tasks + each) for each in range(tasks)),
            "LAUNCH_NODE_IPADDR": "127.0.0.1",
            "SRUN_COMM_HOST": "127.0.0.1",
        }
        own = job | {f"SLURM_{name}": str(value) for name, value in values.items()}
        if per_task:  # Each task is bound to its own GPUs.
            devices = range(local * per_task, (local + 1) * per_task)
            own["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, devices))
        return own | on_host(node, nodes) | {"SLURMD_NODENAME": names[node]}

    _prepare(given)
    hosts = range(min(nodes, HOSTS_RUN))
    return run_tasks((command, variables(node, local)) for node in hosts for local in range(tasks))


def scontrol(words: Sequence[str]) -> int:
    """Answer ``show hostnames``. Any other request succeeds, and does nothing."""
    if words[:1] == ["show"] and "".join(words[1:2]).startswith("hostname"):
        print(*host_names("".join(words[2:3]) or os.getenv("SLURM_JOB_NODELIST", "")), sep="\n")
    return 0


def sinfo(words: Sequence[str]) -> int:
    """List no partition."""
    if "--json" in words:
        print(json.dumps({"sinfo": []}))
    return 0
