"""Getting the user's workloads into a loader process: from a file, or from the caller."""

import importlib
import sys
import types
from pathlib import Path

from meshtrace.errors import MeshtraceError, UsageError, not_one_of
from meshtrace.worker.failures import Raised
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.tasks import LoadFile, LoadPacked
from meshtrace.worker.workloads import Outline, Workload


@perform.register
def load_file(task: LoadFile, process: Process) -> list[Outline]:
    path, name = task.path, task.name
    try:
        module = _run_file(path.resolve())
    except (Exception, SystemExit) as error:
        raise MeshtraceError(f"cannot load {path}: {Raised.of(error)}") from None
    found = {key: value for key, value in vars(module).items() if isinstance(value, Workload)}
    if name is None:
        # A workload with two names goes by the first.
        own = {id(w): key for key, w in reversed(found.items()) if not _is_imported(w, module)}
        found = {key: value for key, value in found.items() if key in own.values()}
    elif name in found:
        found = {name: found[name]}
    elif hasattr(module, name):
        raise UsageError(f"{path}::{name} is not a program: add @meshtrace.program(mesh=...)")
    else:
        raise UsageError(f"{path}: {not_one_of('program', name, found)}")
    chosen = {key: value.with_options(name=key, **task.options) for key, value in found.items()}
    process.loaded.update(chosen)
    return [workload.outline(path.stem) for workload in chosen.values()]


@perform.register
def load_packed(task: LoadPacked, process: Process) -> None:
    try:
        process.loaded[task.name] = task.value.unpack()
    except Exception as error:
        raise MeshtraceError(f"the ranks cannot load {task.name}: {Raised.of(error)}") from None


def _is_imported(workload: Workload, module: types.ModuleType) -> bool:
    home = sys.modules.get(workload._home() or "", module)
    return home is not module and getattr(home, workload.name, None) is workload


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
