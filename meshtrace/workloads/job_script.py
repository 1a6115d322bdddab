"""The script of a job: what its launcher would start, until that has taken its steps."""

import os
import sys
from contextlib import nullcontext

from meshtrace._torch.frames import name_sources_from
from meshtrace.tracing.rank import Rank
from meshtrace.workloads.launchers.python import Python
from meshtrace.workloads.launchers.spawning import forking_children, run_call
from meshtrace.workloads.script_errors import explained
from meshtrace.workloads.warm_imports import point_copies_at_patches


def load(python: Python, cwd: str, variables: dict[str, str | None]) -> None:
    """In the loader: take the folder, the variables and the import path that all ranks share."""
    name_sources_from(os.getcwd())
    os.chdir(cwd)
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    python.prepare()


def run(rank: Rank, *, python: Python) -> None:
    rank.process.say("setting up")
    start = rank.plan.launch.start_of(rank.number)
    # A child that imported the script anew would not find the stand-ins.
    children = forking_children() if rank.plan.machine.packages else nullcontext()
    with rank.watched(), rank.recording(), explained(), children:
        point_copies_at_patches()
        try:
            with rank.process.ending_children():
                own = python._replace(arguments=start.arguments)
                sys.argv[:] = [own.target, *own.arguments]
                _kept.append(run_call(start.call) if start.call else own.run())
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise


#: The script's globals. Freeing a DDP model whose group was destroyed can hang.
_kept: list[object] = []
