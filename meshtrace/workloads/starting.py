"""Starting the loaders from which a workload's ranks are forked. This loads no torch."""

import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meshtrace._torch.frames import source_name
from meshtrace.ir.words import plural
from meshtrace.machine.files.views import FileChange
from meshtrace.machine.specs import Machine
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.notes import print_note
from meshtrace.tracing.plans import Plan, lazy
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.leading_imports import Imports, leading_imports
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.packing import pack
from meshtrace.tracing.processes.servers import expect_inductor
from meshtrace.workloads.launchers.claims import Launched
from meshtrace.workloads.launchers.commands import Command
from meshtrace.workloads.workload import Workload

_LOAD_FILE = lazy("workloads.loading:load_file")
_LOAD_VALUE = lazy("workloads.loading:load_value")
_DISPATCH = lazy("workloads.launchers.dispatcher:dispatch")
_LOAD_JOB = lazy("workloads.job_script:load")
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
def launched(
    command: Command, plan: Plan, progress: Progress, files: Sequence[FileChange] = ()
) -> Iterator[tuple[Loader, Plan]]:
    """Run a job's command up to its ranks. Give their loader, and the plan with their Launch.

    It finds the ``files`` that an earlier run has written.
    """
    options: dict[str, Any] = {"label": plan.name, "progress": progress, "network": plan.network}
    dispatch = _DISPATCH.bind(command=command, machine=plan.machine)
    with Loader(dispatch, env=command.env, is_launching=True, files=files, **options) as dispatcher:
        dispatcher.end_processes()
        if isinstance(found := dispatcher.result, Failure):
            raise dispatcher.error_for(found)
        if found.is_part_of_a_script:
            ranks = plural(found.launch.world_size, "rank")
            print_note(
                f"{plan.name} is traced at its first launch: {ranks} of {found.python.target}"
            )
        if _may_compile(found, command, plan.machine):
            expect_inductor()
        variables = {**command.env, **found.variables}
        env = {name: value for name, value in variables.items() if value is not None}
        with Loader(
            _LOAD_JOB.bind(python=found.python, cwd=found.cwd, variables=variables),
            env=env,
            imports=_imports_of_script(found, env, plan.machine),
            files=dispatcher.changed_files(found.changes_until),
            **options,
        ) as loader:
            script = found.python.target if found.python.kind != "code" else command.name
            if found.python.kind == "script":
                script = os.path.normpath(os.path.join(found.cwd, script))
            yield (
                loader,
                dataclasses.replace(
                    plan,
                    script=plan.script.bind(python=found.python),
                    launch=found.launch,
                    source=plan.source or source_name(script, 1),
                ),
            )


@contextmanager
def function_on_gloo(
    function: Callable[[Any], object], mesh: Mapping[str, int], progress: Progress
) -> Iterator[tuple[Loader, Plan]]:
    """Give the plan that calls a function of the mesh on gloo ranks, outside the fence."""
    name = getattr(function, "__name__", "the function")
    load = _LOAD_VALUE.bind(name=name, value=pack(function))
    with Loader(load, label=name, progress=progress, is_fenced=False) as loader:
        yield loader, Plan(name=name, script=_CALL).on_mesh(mesh).on_gloo()


def _may_compile(found: Launched, command: Command, machine: Machine) -> bool:
    """Guess whether a job uses Inductor, which its ranks then need not each import."""
    text = " ".join(command.words)
    with suppress(OSError, ValueError):
        text += Path(found.cwd, found.python.target).read_text(errors="replace")
    asks = re.search(r"\btorch\.compile\b|\w\.compile\(\)|--[\w.-]*compile", text)
    is_plain = "aot_eager" in text or machine.backend == "aot_eager"
    return machine.backend == "inductor" or bool(asks and not is_plain)


def _imports_of(file: str | Path) -> Imports:
    return Imports(leading_imports(file), os.getcwd(), list(sys.path))


def _imports_of_script(found: Launched, env: Mapping[str, str], machine: Machine) -> Imports | None:
    if found.python.kind != "script":
        return None
    path = [*found.python.import_path(found.cwd, {**os.environ, **env}), *sys.path]
    own = {name for start in found.launch.starts for name in start.variables}
    around = _AS_ON_A_RANK.bind(machine=machine, own_variables=sorted(own))
    script = Path(found.cwd, found.python.target)
    return Imports(leading_imports(script, path), found.cwd, path, around)
