"""Sending the user's functions and values to another process of ours."""

import enum
import functools
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Generic, TypeVar, cast

from meshtrace.errors import UsageError

T = TypeVar("T", covariant=True)
V = TypeVar("V")

#: cloudpickle's registry is global.
_lock = threading.Lock()
_OP_TYPES = ("_OpNamespace", "OpOverloadPacket", "OpOverload")


@dataclass(frozen=True, slots=True)
class Packed(Generic[T]):
    """A pickled value, which can pass through a process that could not load it."""

    data: bytes

    def unpack(self) -> T:
        return pickle.loads(self.data)


def _find_op(name: str) -> object:
    """Return the op of a name.

    ``aten = torch.ops.aten`` is a common global, and does not pickle.
    """
    return functools.reduce(getattr, name.split("."), importlib.import_module("torch").ops)


def _name_of_native(value: object) -> str | None:
    """Return the name of something that cloudpickle would try to copy, such as
    ``torch._dynamo.config`` or ``SDPBackend``.
    """
    if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
        return f"{value.__name__}:" if sys.modules.get(value.__name__) is value else None
    if type(value).__name__ == "pybind11_type":
        members = getattr(sys.modules.get(value.__module__), "__dict__", {}).items()
        return next((f"{value.__module__}:{name}" for name, each in members if each is value), None)
    return None


class _Globals(dict[str, Any]):
    """The globals of a module that is sent by value. In the loader they become a module again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _module_globals, (dict(self),)


class _ImportedGlobals(dict[str, Any]):
    """The globals of a module that the other process imports for itself."""

    def __init__(self, module: str) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _imported_globals, (self.module,)


def _imported_globals(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


@dataclass
class _ChangedGlobals:
    """Settings that a function reads. Those that the caller has changed go into its module."""

    module: str
    values: dict[str, object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _changed_globals, (self.module, self.values)


#: Whether a global differs from what importing gives, decided once. A rank that imports the
#: module again may rightly get another value than its loader did.
_is_changed: dict[tuple[str, str], bool] = {}


def _changed_globals(module: str, values: dict[str, object]) -> dict[str, object]:
    fresh = _imported_globals(module)

    def differs(name: str) -> bool:
        return name not in fresh or not _is_plain(fresh[name]) or fresh[name] != values[name]

    return {k: v for k, v in values.items() if _is_changed.setdefault((module, k), differs(k))}


def _is_plain(value: object, depth: int = 8) -> bool:
    """Whether this is data that equality tells all about."""
    parts: Iterable[object]
    if type(value) is dict:
        parts = value.items()
    elif type(value) in (tuple, list, set, frozenset):
        parts = cast(Iterable[object], value)
    elif (
        is_dataclass(value) and type(value).__eq__ is not object.__eq__ and type(value) is not type
    ):
        parts = (getattr(value, field.name, None) for field in fields(value))
    else:
        is_dtype = type(value).__module__ == "torch" and type(value).__name__ == "dtype"
        return is_dtype or isinstance(value, str | bytes | int | float | enum.Enum | None)
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)


def _module_globals(initial: dict[str, Any]) -> dict[str, Any]:
    # Dynamo finds a function's globals by importing the module of that name.
    module = sys.modules[initial["__name__"]] = types.ModuleType(initial["__name__"])
    vars(module).update(initial)
    return vars(module)


def pack(value: V, *, with_globals: bool = True) -> Packed[V]:
    """Pickle a value, with the code of modules that the other process could not import.

    ``with_globals`` makes those modules importable there, which Dynamo needs.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name
                return marshal.loads, (marshal.dumps(obj),)
            if type(obj).__module__ == "torch._ops" and type(obj).__name__ in _OP_TYPES:
                return _find_op, (
                    getattr(obj, "name", "") if isinstance(obj, types.ModuleType) else str(obj),
                )
            if name := _name_of_native(obj):
                return pkgutil.resolve_name, (name,)
            if isinstance(obj, types.FunctionType) and (home := self.importable(obj.__globals__)):
                return self.in_own_module(obj, home)
            return super().reducer_override(obj)

        def importable(self, namespace: dict[str, Any]) -> str | None:
            name = namespace.get("__name__")
            is_module = getattr(sys.modules.get(name or ""), "__dict__", None) is namespace
            by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
            is_sent = any(f"{name}.".startswith(f"{each}.") for each in by_value)
            return name if is_module and not is_sent else None

        def in_own_module(self, function: types.FunctionType, home: str) -> Any:
            """Pickle a function by value, but with its module's globals, where cloudpickle would
            give it its own.
            """
            self.globals_ref.setdefault(id(function.__globals__), _ImportedGlobals(home))
            reduced = super().reducer_override(function)
            if reduced is not NotImplemented:
                slots = reduced[2][1]
                plain = {k: v for k, v in slots["__globals__"].items() if _is_plain(v)}
                slots["__globals__"] = _ChangedGlobals(home, plain)
            return reduced

    with _lock:
        return Packed(_pack(value, Pickler, with_globals))


def _pack(value: object, pickler_class: type, with_globals: bool) -> bytes:
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered and _cannot_be_imported(name, module)
    ]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        data = io.BytesIO()
        pickler = pickler_class(data)
        for module in (sys.modules["__main__"], *by_value) if with_globals else ():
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


def _cannot_be_imported(name: str, module: object) -> bool:
    """Return whether a module was loaded by its path, as pytest loads a test module."""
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
