"""Wrappers that intercept calls of Python's or NumPy's functions, except while Dynamo traces."""

import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from meshtrace._torch.compiler import never_compile_at_all, remember_random_functions

Function = Callable[..., Any]


class _Heard:
    """Stands for a function. Like a builtin, it does not become a method in a class's body."""

    def __init__(self, original: Function, call: Function) -> None:
        self.__wrapped__, self._call = original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._call(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        """A builtin is pickled by its name, under which it can no longer be found."""
        owner, name = getattr(self.__wrapped__, "__self__", None), self.__wrapped__.__name__
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)


def heard_function(call: Function, original: Function) -> Function:
    """Return a function that runs ``call(original, *args, **kwargs)``."""
    remember_random_functions()
    never_compile_at_all(_Heard.__call__.__code__)
    return _Heard(original, call)


def heard_method(call: Function, original: Function) -> Function:
    """Return a method that runs ``call(original, self, *args, **kwargs)``."""

    def heard(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(owner, *args, **kwargs)
        return call(original, owner, *args, **kwargs)

    never_compile_at_all(heard.__code__)
    return heard
