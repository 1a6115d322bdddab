"""Running a command on many hosts, which are all this one: ssh, pdsh, and what srun needs."""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from meshtrace.errors import UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.machine.programs.options import split_options

#: These variables say which host a process is on, and on how many its command runs.
HOST, HOSTS = "MESHTRACE_HOST", "MESHTRACE_HOSTS"
#: This one is set in a batch script, which nobody will run on the other hosts.
BATCH = "MESHTRACE_BATCH"
#: A command runs on the first two hosts alone. What the others would start follows from those.
HOSTS_RUN = 2
_ADDRESS = "127.0.0.1"


def run_tasks(tasks: Iterable[tuple[Sequence[str], Mapping[str, str]]]) -> int:
    """Run commands side by side, each with further variables. Return the worst status."""
    try:
        started = [subprocess.Popen(words, env={**os.environ, **more}) for words, more in tasks]
    except OSError as error:
        raise UsageError(f"cannot run {error.filename}: {error.strerror}") from None
    return max(abs(process.wait()) for process in started)


def on_host(number: int, count: int) -> dict[str, str]:
    return {HOST: str(number), HOSTS: str(count)}


def host_names(hostlist: str) -> list[str]:
    """Return the names in a list such as ``gpu[01-04,07],login``, as Slurm and pdsh write it."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", hostlist):
        for name in _expanded(pattern):
            names.append(name)
            if len(names) > MAX_WORLD:
                raise UsageError(f"{hostlist} names more than {MAX_WORLD:,} hosts")
    return names


def _expanded(pattern: str) -> Iterator[str]:
    if not (found := re.search(r"\[(\d+(-\d+)?(,\d+(-\d+)?)*)\]", pattern)):
        yield pattern
        return
    for first, _, last in (each.partition("-") for each in found[1].split(",")):
        for number in range(int(first), int(last or first) + 1):
            start = f"{pattern[: found.start()]}{number:0{len(first)}}"
            yield from (start + rest for rest in _expanded(pattern[found.end() :]))


def hostname(words: Sequence[str]) -> int:
    wants_an_address = {"-i", "-I", "--ip-address", "--all-ip-addresses"} & set(words)
    print(_ADDRESS if wants_an_address else os.getenv("SLURMD_NODENAME") or socket.gethostname())
    return 0


def ssh(words: Sequence[str]) -> int:
    _, (_, *command) = split_options(words, "46AaCfGgKkMNnqsTtVvXxYy")
    command = split_options(command, "46AaCfGgKkMNnqsTtVvXxYy")[1]
    os.environ.pop(BATCH, None)
    return run_tasks([(["bash", "-c", " ".join(command)] if command else ["bash"], {})])


def pdsh(words: Sequence[str]) -> int:
    options, command = split_options(words, "SkNbdqhVLa")
    if not (names := host_names(options.get("w", ""))):
        print("pdsh: no remote hosts specified", file=sys.stderr)
        return 1

    def task(number: int, name: str) -> tuple[list[str], dict[str, str]]:
        values = {"%n": str(number), "%h": name, "%%": "%"}
        line = re.sub("%[nh%]", lambda found: values[found[0]], " ".join(command))
        return ["bash", "-c", line], on_host(number, len(names))

    return run_tasks(task(*each) for each in enumerate(names[:HOSTS_RUN]))
