"""Triton kernels, which are never run: a launch only shows what it reads and writes.

Without triton, a script that imports it gets a stand-in. torch does not, and keeps its own paths.
"""

import builtins
import importlib.util
import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
import wrapt

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import after_import, together
from meshtrace.machine.packages.launches import launch
from meshtrace.machine.packages.triton_stores import written_parameters


def _launch(names: Sequence[str], written: Collection[str], *args: Any, **kwargs: Any) -> None:
    given = dict(zip(names, args, strict=False)) | kwargs
    # A tensor descriptor holds its tensor as `base`.
    values = {name: getattr(value, "base", value) for name, value in given.items()}
    changed = [value for name, value in values.items() if name in written]
    launch("triton kernel", changed, [v for name, v in values.items() if name not in written])


def _run(kernel: Any, *args: object, **kwargs: object) -> None:
    function = kernel
    while not inspect.isfunction(function):
        function = function.fn
    _launch(kernel.arg_names, written_parameters(function), *args, **kwargs)


class _Kernel:
    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn, self.__name__ = fn, fn.__name__
        self.arg_names = list(inspect.signature(fn).parameters)

    @torch.compiler.assume_constant_result
    def _writes(self) -> tuple[str, ...]:
        return tuple(written_parameters(self.fn))

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.run

    def run(self, *args: object, **kwargs: object) -> None:
        _launch(self.arg_names, self._writes(), *args, **kwargs)


class _Constant(wrapt.ObjectProxy):
    """``tl.constexpr(3)`` acts as its value does."""

    @property
    def value(self) -> object:
        return self.__wrapped__


class _Descriptor:
    def __init__(self, base: torch.Tensor, *args: object, **kwargs: object) -> None:
        self.base = base

    @staticmethod
    def from_tensor(tensor: torch.Tensor, *args: object, **kwargs: object) -> "_Descriptor":
        return _Descriptor(tensor)


class _Config:
    def __init__(
        self, kwargs: object, num_warps: int = 4, num_stages: int = 3, **more: object
    ) -> None:
        vars(self).update(more, kwargs=kwargs, num_warps=num_warps, num_stages=num_stages)


class _Anything(ModuleType):
    """Any name in triton. As a decorator it makes a kernel; any other call gives itself."""

    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, inner := _Anything(f"{self.__name__}.{name}"))
        return inner

    def __call__(self, *args: Any, **kwargs: object) -> Any:
        if len(args) == 1 and isinstance(args[0], _Kernel | int | float):
            return args[0]
        return _Kernel(args[0]) if len(args) == 1 and inspect.isfunction(args[0]) else self

    def __or__(self, other: object) -> "_Anything":
        return self

    __ror__ = __getitem__ = __or__

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()


def _importing_a_stand_in(original: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    triton = _Anything("triton")
    vars(triton).update(
        __version__="3.5.0",
        Config=_Config,
        cdiv=lambda a, b: -(-a // b),
        next_power_of_2=lambda n: 1 << max(n - 1, 0).bit_length(),
    )

    triton.language.constexpr = _Constant
    triton.tools.tensor_descriptor.TensorDescriptor = _Descriptor

    def __import__(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or name.partition(".")[0] != "triton" or frames.is_called_by_torch():
            return original(name, globals, locals, fromlist, level)
        module = triton
        for part in name.split(".")[1:] if fromlist else ():
            module = getattr(module, part)
        return module

    return __import__


def _never_launched(module: ModuleType) -> AbstractContextManager[None]:
    kinds = (module.runtime.JITFunction, module.runtime.Autotuner, module.runtime.Heuristics)
    return together(*(patches.TRITON.applied_to(kind, "run", lambda _: _run) for kind in kinds))


def triton_kernels() -> AbstractContextManager[None]:
    if importlib.util.find_spec("triton") is None:
        return patches.TRITON.applied_to(builtins, "__import__", _importing_a_stand_in)
    return after_import("triton", _never_launched)
