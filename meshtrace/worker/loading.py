"""Getting the user's workloads into a loader process: from a file, or from the caller."""

import importlib
import inspect
import math
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from meshtrace._torch.frames import is_own_file
from meshtrace._torch.rank_reads import RankReads
from meshtrace.errors import MeshtraceError, UsageError, not_one_of
from meshtrace.simulation.peers import set_launcher_variables
from meshtrace.worker.failures import Raised
from meshtrace.worker.inductor.preloading import preload_inductor
from meshtrace.worker.performing import Process, Reloading, perform
from meshtrace.worker.tasks import LoadedFile, LoadFile, LoadPacked, Seat, Task
from meshtrace.worker.workloads import StepWorkload, Workload

T = TypeVar("T")


@perform.register
def load_file(task: LoadFile, process: Process) -> LoadedFile:
    path, name = task.path, task.name
    try:
        with _noticing_rank_reads(task, process):
            module = _run_file(path.resolve())
    except (Exception, SystemExit) as error:
        raise MeshtraceError(f"cannot load {path}: {Raised.of(error)}") from None
    found = {key: value for key, value in vars(module).items() if isinstance(value, Workload)}
    names = list(found)
    if name is None:
        # A workload with two names goes by the first.
        own = {id(w): key for key, w in reversed(found.items()) if not _is_imported(w, module)}
        found = {key: value for key, value in found.items() if key in own.values()}
    elif name in found:
        found = {name: found[name]}
    elif named := {key: each for key, each in found.items() if each._held_as(key).name == name}:
        found = named
    elif hasattr(module, name):
        raise UsageError(f"{path}::{name} is not a program: add @meshtrace.program(mesh=...)")
    else:
        raise UsageError(f"{path}: {not_one_of('program', name, found)}")
    chosen = {key: value._held_as(key).with_options(**task.options) for key, value in found.items()}
    process.loaded.update(chosen)
    _prepare_for(chosen.values())
    outlines = [workload.outline(path.stem) for workload in chosen.values()]
    return LoadedFile(outlines, [each for each in names if each not in chosen])


@perform.register
def load_packed(task: LoadPacked, process: Process) -> None:
    try:
        with _noticing_rank_reads(task, process):
            process.loaded[task.name] = task.value.unpack()
    except Exception as error:
        raise MeshtraceError(f"the ranks cannot load {task.name}: {Raised.of(error)}") from None
    _prepare_for([process.loaded[task.name]])


def _prepare_for(loaded: Iterable[object]) -> None:
    if any(isinstance(each, StepWorkload) and each.backend == "inductor" for each in loaded):
        preload_inductor()


def loaded_on(seat: Seat, process: Process, name: str, kind: type[T]) -> T:
    """What the loader holds under a name, loaded anew if importing it depends on the rank."""
    if (reloading := process.reloading) is not None:
        set_launcher_variables(seat.rank, math.prod(seat.mesh.values()))
        for module in reloading.modules:
            del sys.modules[module]
        perform(reloading.task, process)
    return process.find(name, kind)


@contextmanager
def _noticing_rank_reads(task: Task[Any], process: Process) -> Iterator[None]:
    """Installed packages are not loaded again, so what they read counts for nothing."""

    def is_own(file: object) -> bool:
        return isinstance(file, str) and is_own_file(file)

    before, reads = set(sys.modules), RankReads()
    with reads.watching_environment():
        yield
    if sources := [source for source, file in reads.sources.items() if is_own(file)]:
        new = {name: sys.modules[name] for name in sys.modules.keys() - before}
        own = [
            name
            for name, module in new.items()
            if is_own(inspect.getattr_static(module, "__file__", None))
        ]
        process.reloading = Reloading(task, own, sources[0])


def _is_imported(workload: Workload, module: types.ModuleType) -> bool:
    home = sys.modules.get(workload._home() or "", module)
    return home is not module and any(each is workload for each in vars(home).values())


def _run_file(path: Path) -> types.ModuleType:
    """Like ``python file.py`` but not as ``__main__``, and with relative imports in a package."""
    root, package = path.parent, list[str]()
    while (root / "__init__.py").exists() and root != root.parent:
        package.insert(0, root.name)
        root = root.parent
    sys.path[:0] = [str(root)] if package else [str(path.parent)]
    sys.path += [str(path.parent), str(Path.cwd())]
    if package:
        importlib.import_module(".".join(package))
    name = ".".join([*package, path.stem.replace(".", "_")])
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = str(path), ".".join(package)
    # From the source: cached bytecode misses an edit of the same length in the same second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module
