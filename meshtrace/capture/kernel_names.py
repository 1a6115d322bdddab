"""Reading what a kernel names, as a last resort where it cannot be run with its true values."""

import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, MethodType
from typing import Any

from meshtrace._torch.frames import DISTRIBUTED, closure_of, is_user_file

_COLLECTIVE_NAME = re.compile(
    r"(all_?(gather|reduce)|reduce_scatter|all_?to_?all|batch_isend_irecv|_?c10d)\w*"
    r"|i?send|i?recv|barrier|broadcast|redistribute|full_tensor"
)
#: Tensors have methods of these names too, so they count only for torch.distributed's functions.
_AMBIGUOUS_NAMES = ("gather", "scatter", "reduce")
_ARITHMETIC = ("torch", "numpy", "scipy")
#: By these names, code that is otherwise harmless can get at any other.
_WAYS_OUT = {
    *("distributed", "_distributed_c10d", "ops", "_ops", "library", "_library", "modules"),
    *("getattr", "eval", "exec", "globals", "vars", "__import__", "importlib", "ctypes"),
    *("collections", "types", "weakref", "queue", "contextvars", "_contextvars", "_thread"),
}


@cache
def names_a_collective(kernel: Callable[..., object]) -> bool:
    """Whether it, or a function that it names, names one. A no proves nothing."""
    for code in _reached_from(kernel):
        if DISTRIBUTED.holds(code.co_filename):
            if code.co_name in _AMBIGUOUS_NAMES or _COLLECTIVE_NAME.fullmatch(code.co_name):
                return True
        elif is_user_file(code.co_filename) and any(
            map(_COLLECTIVE_NAME.fullmatch, _names_in(code))
        ):
            return True
    return False


@cache
def turns_modes_off(kernel: Callable[..., object]) -> bool:
    users = (code for code in _reached_from(kernel) if is_user_file(code.co_filename))
    return any(_names_in(code) & {"no_dispatch", "_DisableTorchDispatch"} for code in users)


def _reached_from(kernel: Callable[..., object]) -> Iterator[CodeType]:
    """Find a function's code, and that of the user's functions which it names, at any depth."""
    pending: list[Any] = [kernel]
    seen = set()
    while pending:
        value = pending.pop()
        value = value.func if isinstance(value, partial) else value
        value = value.__func__ if isinstance(value, MethodType | staticmethod) else value
        function = inspect.unwrap(value) if inspect.isfunction(value) else None
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        yield function.__code__
        if is_user_file(function.__code__.co_filename):
            names = _names_in(function.__code__)
            values = [*closure_of(function).values(), *map(function.__globals__.get, names)]
            pending += (inspect.getattr_static(v, name, None) for v in values for name in names)
            pending += (item for each in values if type(each) is dict for item in each.values())
            pending += values


@cache
def only_computes(kernel: Callable[..., object]) -> bool:
    """Whether all that it can reach is arithmetic or data, whichever way it branches."""
    pending: list[Any] = [kernel]
    seen: dict[int, object] = {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if type(value) in (dict, list, tuple, set, frozenset):
            pending += value.values() if type(value) is dict else value
        elif type(value) is partial:
            pending += [value.func, value.args, value.keywords]
        elif inspect.isfunction(value) and not _is_harmless(value.__globals__.get("__name__")):
            names = _names_in(value.__code__)
            if names & _WAYS_OUT or _imports_in(value.__code__):
                return False
            pending += (value.__globals__.get(name) for name in names)
            pending += [value.__defaults__, value.__kwdefaults__, closure_of(value)]
        elif inspect.isfunction(value):
            pending += [closure_of(value)]  # A decorator's, which holds what it wraps.
        elif not _is_harmless(_home(value)):
            return False
    return True


def _home(value: object) -> str | None:
    if inspect.ismodule(value):
        return value.__name__
    is_named = inspect.isclass(value) or inspect.isroutine(value)
    return getattr(value if is_named else type(value), "__module__", None)


def _is_harmless(module: str | None) -> bool:
    package, *inner = (module or "").split(".")
    is_known = package in _ARITHMETIC or package in sys.stdlib_module_names
    return is_known and not _WAYS_OUT & {package, *inner}


def _imports_in(code: CodeType) -> bool:
    imports = (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return not all(map(_is_harmless, imports)) or any(map(_imports_in, inner))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)
