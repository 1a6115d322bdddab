"""Getting the user's programs into a job process: from a file, or from the calling process."""

import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshtrace.errors import MeshtraceError, UsageError, not_one_of
from meshtrace.tracing.program import Outline, Program
from meshtrace.tracing.user_code import describe_exception

#: What this job process loaded. Its ranks are forks, so they see it too.
loaded: dict[str, Any] = {}


def load_file(path: Path, name: str | None, options: Mapping[str, Any]) -> list[Outline]:
    """Run a file, and keep its programs or the one with ``name``."""
    try:
        module = _run_file(path.resolve())
    except (Exception, SystemExit) as error:
        raise MeshtraceError(f"cannot load {path}: {describe_exception(error)[0]}") from None
    programs = {key: value for key, value in vars(module).items() if isinstance(value, Program)}
    if name is None:
        own = {id(p): key for key, p in reversed(programs.items()) if not _imported(p, module)}
        programs = {key: value for key, value in programs.items() if key in own.values()}
    elif name in programs:
        programs = {name: programs[name]}
    elif hasattr(module, name):
        raise UsageError(f"{path}::{name} is not a program: add @meshtrace.program(mesh=...)")
    else:
        raise UsageError(f"{path}: {not_one_of('program', name, programs)}")
    loaded.update({key: value.with_options(name=key, **options) for key, value in programs.items()})
    return [loaded[key].outline(path.stem) for key in programs]


def _imported(program: Program, module: types.ModuleType) -> bool:
    home = sys.modules.get(getattr(program.build, "__module__", ""), module)
    return home is not module and getattr(home, program.name, None) is program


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


_packing = threading.Lock()
_OP_TYPES = ("_OpNamespace", "OpOverloadPacket", "OpOverload")


def _find_op(name: str) -> Any:
    """``aten = torch.ops.aten`` is a common global, and does not pickle."""
    return functools.reduce(getattr, name.split("."), importlib.import_module("torch").ops)


class _Globals(dict[str, Any]):
    """The globals of a module that is sent by value. In the job they become a module again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_globals, (dict(self),)


def _module_globals(initial: dict[str, Any]) -> dict[str, Any]:
    # Dynamo finds a function's globals by importing the module of that name.
    module = sys.modules[initial["__name__"]] = types.ModuleType(initial["__name__"])
    vars(module).update(initial)
    return vars(module)


def pack(value: object, *, for_job: bool = True) -> bytes:
    """Pickle a function or a program, with the code of modules that a rank could not import."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name
                return marshal.loads, (marshal.dumps(obj),)
            if type(obj).__module__ == "torch._ops" and type(obj).__name__ in _OP_TYPES:
                return _find_op, (
                    getattr(obj, "name", "") if isinstance(obj, types.ModuleType) else str(obj),
                )
            return super().reducer_override(obj)

    with _packing:  # cloudpickle's registry is global.
        return _pack(value, Pickler, for_job)


def _pack(value: object, pickler_class: type, for_job: bool) -> bytes:
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered and _is_stray(name, module)
    ]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        data = io.BytesIO()
        pickler = pickler_class(data)
        for module in (sys.modules["__main__"], *by_value) if for_job else ():
            pickler.globals_ref[id(vars(module))] = _Globals()
        pickler.dump(value)
        return data.getvalue()
    except Exception as error:
        raise UsageError(
            f"cannot send this to the ranks, which are other processes: {error}. "
            "Create that object inside the function instead of capturing it."
        ) from None
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _is_stray(name: str, module: object) -> bool:
    """A test module, which pytest loads in its own way, or any other loaded by path."""
    spec = vars(module).get("__spec__") if type(module) is types.ModuleType else None
    if spec is None or spec.name != name or not str(spec.origin).endswith(".py"):
        return False
    if "-packages" in spec.origin or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    if name.partition(".")[0] in ("meshtrace", "torch"):
        return False
    if type(spec.loader).__name__ == "AssertionRewritingHook":
        return True
    parent = sys.modules.get(name.rpartition(".")[0])
    finders = (f for f in sys.meta_path if type(f).__name__ != "AssertionRewritingHook")
    found = (finder.find_spec(name, getattr(parent, "__path__", None)) for finder in finders)
    return getattr(next(filter(None, found), None), "origin", None) != spec.origin


def load_packed(name: str, data: bytes) -> None:
    try:
        loaded[name] = pickle.loads(data)
    except Exception as error:
        raise MeshtraceError(
            f"the ranks cannot load {name}: {describe_exception(error)[0]}"
        ) from None
