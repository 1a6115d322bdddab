"""Triton kernels, which are never run: a launch does nothing but spoil the values of its outputs.

Without triton, a script that imports it gets a stand-in. torch does not, and keeps its own paths.
"""

import builtins
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace._torch.patching import after_import, together
from meshtrace._torch.storages import has_data
from meshtrace.errors import UsageError
from meshtrace.machine.tensors import marks


def _launch(kernel: object, *args: object, **kwargs: object) -> None:
    """Skip a Triton kernel.

    Nothing tells inputs from outputs, so all count as made up from here on.
    """
    for value in (*args, *kwargs.values()):
        if type(value) is torch.Tensor and has_data(value) and marks.is_small(value):
            marks.mark(value, marks.origin_of([value]) or marks.origin_here("value"))


def _refuse(kernel: object, *args: object, **kwargs: object) -> None:
    raise UsageError(f"the triton kernel launched at {frames.user_line()} needs a GPU to run")


class _Kernel:
    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn, self.__name__ = fn, fn.__name__
        self.arg_names = list(inspect.signature(fn).parameters)

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.run

    run = _refuse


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
        cdiv=lambda a, b: -(-a // b),
        next_power_of_2=lambda n: 1 << max(n - 1, 0).bit_length(),
    )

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


def _never_launched(
    launch: Callable[..., None], module: ModuleType
) -> AbstractContextManager[None]:
    runtime, patch = module.runtime, patches.TRITON
    return together(
        *(
            patch.applied_to(kind, "run", lambda _: launch)
            for kind in (runtime.JITFunction, runtime.Autotuner, runtime.Heuristics)
        )
    )


@contextmanager
def triton_kernels(*, are_needed: bool = False) -> Iterator[None]:
    """Skip the launches of Triton kernels.

    If their results ``are_needed``, a launch is an error.
    """
    launch = _refuse if are_needed else _launch
    if importlib.util.find_spec("triton") is None:
        patch = patches.TRITON.applied_to(builtins, "__import__", _importing_a_stand_in)
    else:
        patch = after_import("triton", partial(_never_launched, launch))
    with patch, wrapped_attribute(_Kernel, "run", lambda _: launch):
        yield
