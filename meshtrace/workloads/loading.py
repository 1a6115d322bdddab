"""Getting the user's workloads into a loader process: from a file, or from the caller."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from meshtrace._torch.frames import is_own_file
from meshtrace._torch.rank_reads import RankReads
from meshtrace.errors import MeshtraceError, UsageError, not_one_of
from meshtrace.machine.compiler.inductor.preloading import preload_inductor
from meshtrace.machine.packages.catalog import package_wanted_by
from meshtrace.machine.packages.finder import standing_in
from meshtrace.tracing.failures.failure import Raised, chain
from meshtrace.tracing.processes.packing import Packed
from meshtrace.tracing.rank import Rank
from meshtrace.workloads.programs import Program
from meshtrace.workloads.workload import LoadedFile, Workload


@dataclass(frozen=True)
class _Reloading:
    """For user's code that reads its rank while it is imported, and so must run on each rank."""

    load: Callable[[], object]
    #: The modules of the user's that loading brought in, and the line that read the rank.
    modules: list[str]
    source: str


#: The user's workloads and functions, by name. A rank inherits them from its loader.
_loaded: dict[str, object] = {}
_reloadings: list[_Reloading] = []
_finders = ExitStack()


def load_file(*, path: Path, name: str | None, options: Mapping[str, object]) -> LoadedFile:
    """Run a file, and keep its workloads, or only the one with ``name``."""
    try:
        with _noticing_rank_reads(partial(load_file, path=path, name=name, options=options)):
            module = _with_stand_ins(partial(_run_file, path.resolve()))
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
    chosen = {key: value._held_as(key).with_options(**options) for key, value in found.items()}
    _loaded.update({workload.name: workload for workload in chosen.values()})
    _prepare_for(chosen.values())
    outlines = [workload._outline(path.stem) for workload in chosen.values()]
    return LoadedFile(outlines, [each for each in names if each not in chosen])


def load_value(*, name: str, value: Packed[object]) -> None:
    """Keep a workload or a function of the caller's under this name."""
    try:
        with _noticing_rank_reads(partial(load_value, name=name, value=value)):
            _loaded[name] = value.unpack()
    except Exception as error:
        raise MeshtraceError(f"the ranks cannot load {name}: {Raised.of(error)}") from None
    _prepare_for([_loaded[name]])


def _prepare_for(loaded: Iterable[object]) -> None:
    if any(isinstance(each, Program) and each.backend == "inductor" for each in loaded):
        preload_inductor()


def loaded_on(rank: Rank) -> object:
    """Return what the plan is named for. If importing it depends on the rank, it is loaded anew."""
    for reloading in _reloadings[:1]:
        for module in reloading.modules:
            del sys.modules[module]
        reloading.load()
        rank.hints.axes_read += rank.plan.mesh or ()
        rank.hints.rank_read = reloading.source
    return _loaded[rank.plan.name]


@contextmanager
def _noticing_rank_reads(load: Callable[[], object]) -> Iterator[None]:
    """Note whether the user's files read their rank while they are imported.

    Installed packages are not loaded again, so what they read counts for nothing.
    """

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
        _reloadings.append(_Reloading(load, own, sources[0]))


def _with_stand_ins(run: Callable[[], types.ModuleType]) -> types.ModuleType:
    """Run a file. If it imports a CUDA package that is missing, run it again with our stand-in."""
    wanted: list[str] = []
    _finders.enter_context(standing_in(wanted))
    while True:
        try:
            return run()
        except Exception as error:
            if (package := package_wanted_by(chain(error))) is None or package in wanted:
                raise
            wanted.append(package)


def _is_imported(workload: Workload, module: types.ModuleType) -> bool:
    home = sys.modules.get(workload._home() or "", module)
    return home is not module and any(each is workload for each in vars(home).values())


def _run_file(path: Path) -> types.ModuleType:
    """Run a file as ``python file.py`` would, but not as ``__main__``, and with relative imports in
    a package.
    """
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
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
