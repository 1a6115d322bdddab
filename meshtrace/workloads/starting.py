"""Starting the loaders from which a workload's ranks are forked. This loads no torch."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meshtrace._torch.frames import source_name
from meshtrace.machine.specs import Machine
from meshtrace.tracing.plans import Launch, Plan, lazy
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.leading_imports import Imports, leading_imports
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.packing import pack
from meshtrace.workloads.launchers.commands import Command
from meshtrace.workloads.workload import Workload

_LOAD_FILE = lazy("workloads.loading:load_file")
_LOAD_VALUE = lazy("workloads.loading:load_value")
_RUN_LAUNCHER = lazy("workloads.launchers.handover:run_launcher")
_AS_ON_A_RANK = lazy("workloads.warm_imports:as_on_a_rank")
_CALL = lazy("workloads.program_script:call_on_mesh")


def file_loader(
    path: Path, name: str | None, options: Mapping[str, object], progress: Progress
) -> Loader:
    """Run a file, and keep its workloads or the one with ``name``. The result is a LoadedFile."""
    return Loader(
        _LOAD_FILE.bind(path=path, name=name, options=options),
        label=str(path),
        progress=progress,
        imports=_imports_of(path),
        network="network" in options,
        keeps_saved_programs=True,
    )


def program_loader(program: Workload, plan: Plan, progress: Progress) -> Loader:
    """Send a program of the calling process to a loader."""
    return Loader(
        _LOAD_VALUE.bind(name=plan.name, value=pack(program)),
        label=plan.name,
        progress=progress,
        imports=_imports_of(program.file),
        network=plan.network,
        keeps_saved_programs=True,
    )


@contextmanager
def launched(command: Command, plan: Plan, progress: Progress) -> Iterator[tuple[Loader, Plan]]:
    """Run a job's launcher in a loader. Give that loader, and the plan with the job's Launch."""
    with Loader(
        _RUN_LAUNCHER.bind(command=command),
        label=plan.name,
        progress=progress,
        env=command.env,
        imports=_imports_of_script(command, plan.machine),
        network=plan.network,
    ) as loader:
        launch: Launch = loader.result
        source = plan.source or source_name(launch.argv[0], 1)
        yield loader, dataclasses.replace(plan, launch=launch, source=source)


@contextmanager
def function_on_gloo(
    function: Callable[[Any], object], mesh: Mapping[str, int], progress: Progress
) -> Iterator[tuple[Loader, Plan]]:
    """Give the plan that calls a function of the mesh on gloo ranks, outside the fence."""
    name = getattr(function, "__name__", "the function")
    load = _LOAD_VALUE.bind(name=name, value=pack(function))
    with Loader(load, label=name, progress=progress, is_fenced=False) as loader:
        yield loader, Plan(name=name, script=_CALL).on_mesh(mesh).on_gloo()


def _imports_of(file: str | Path) -> Imports:
    return Imports(leading_imports(file), os.getcwd(), list(sys.path))


def _imports_of_script(command: Command, machine: Machine) -> Imports:
    script = Path(command.cwd, command.script)
    given = filter(None, command.env.get("PYTHONPATH", "").split(os.pathsep))
    path = [str(script.resolve().parent), *(str(Path(command.cwd, p)) for p in given), *sys.path]
    around = _AS_ON_A_RANK.bind(machine=machine)
    return Imports(leading_imports(script, path), command.cwd, path, around)
