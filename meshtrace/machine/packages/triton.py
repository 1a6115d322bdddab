"""Triton kernels, which are never run: a launch only shows what it reads and writes.

Without triton, a script that imports it gets a stand-in. torch does not, and keeps its own paths.
"""

import builtins
import importlib.util
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
import wrapt

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import after_import, together
from meshtrace.machine.packages.launches import launch
from meshtrace.machine.packages.triton_stores import written_parameters


def _run(kernel: Any, *args: object, **kwargs: object) -> None:
    """Launch a kernel, or a tuner around one. Dynamo traces this."""
    while not hasattr(kernel, "_meshtrace_written"):
        kernel = kernel.fn
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    written: list[object] = []
    read: list[object] = []
    for name, value in given.items():
        # A tensor descriptor holds its tensor as `base`.
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        (written if name in kernel._meshtrace_written else read).append(tensor)
    launch("triton kernel", written, read)


def _reading_its_stores(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(kernel: Any, fn: Callable[..., object], *args: object, **kwargs: object) -> None:
        original(kernel, fn, *args, **kwargs)
        kernel._meshtrace_written = tuple(written_parameters(fn))

    return __init__


class _Kernel:
    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn, self.__name__ = fn, fn.__name__
        self.arg_names = list(inspect.signature(fn).parameters)
        self._meshtrace_written = tuple(written_parameters(fn))

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.run

    run = _run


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
    return together(
        patches.TRITON.applied_to(kinds[0], "__init__", _reading_its_stores),
        *(patches.TRITON.applied_to(kind, "run", lambda _: _run) for kind in kinds),
    )


def _at_any_address(module: ModuleType) -> AbstractContextManager[None]:
    """A descriptor checks its tensor's address, which Dynamo cannot trace."""
    return patches.TRITON.applied_to(
        module.TensorDescriptor, "__post_init__", lambda _: lambda _: None
    )


def triton_kernels() -> AbstractContextManager[None]:
    if importlib.util.find_spec("triton") is None:
        return patches.TRITON.applied_to(builtins, "__import__", _importing_a_stand_in)
    descriptors = after_import("triton.tools.tensor_descriptor", _at_any_address)
    return together(after_import("triton", _never_launched), descriptors)
