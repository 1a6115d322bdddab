"""Where a launcher, or a script that starts its own ranks, gives those ranks to us."""

import os
import shlex
import sys
from collections.abc import Callable
from typing import NoReturn

from meshtrace._torch.frames import name_sources_from
from meshtrace.errors import UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.tracing.plans import Launch
from meshtrace.tracing.processes.process import this_process
from meshtrace.workloads.launchers.commands import Command

_mains: list[Callable[[], object]] = []


def run_launcher(command: Command) -> NoReturn:
    """In a loader: take the job's folder and variables, and run its launcher."""
    name_sources_from(os.getcwd())
    try:
        os.chdir(command.cwd)
    except OSError as error:
        raise UsageError(f"the job cannot run in {command.cwd}: {error.strerror}") from None
    os.environ.update(command.env)
    paths = command.env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = map(os.path.abspath, filter(None, paths))
    command.launcher(command.words)
    raise UsageError(f"`{shlex.join(command.words)}` has ended without starting any rank")


def hand_over(launch: Launch, main: Callable[[], object]) -> NoReturn:
    """Fork the ranks from this point of the running code. Each then calls ``main``."""
    if launch.world_size > MAX_WORLD:
        raise UsageError(f"the job has {launch.world_size:,} ranks; the limit is {MAX_WORLD:,}")
    _mains.append(main)
    this_process.fork_ranks(launch)


def handed_over_main() -> Callable[[], object]:
    return _mains[-1]
