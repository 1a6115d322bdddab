"""The kind of dispatch mode that both watching and standing in are built on."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from meshtrace._torch import patches
from meshtrace._torch.dispatch import DispatchKey, fake_mode_is_on

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_OF_TRACERS = (FakeTensor, FunctionalTensor)
_DEVICE = torch.ops.prim.device.default
#: Hooks for ``sys.settrace`` that are off during torch's own ops, which they would only slow down.
RESTING_HOOKS: list[object] = []


class LocalMode(TorchDispatchMode):
    """Sees ops on local tensors only, after DTensor and its kin have lowered theirs."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # With any other kind of mode on, torch.compile silently does nothing.

    def __torch_dispatch__(
        self,
        op: OpOverload | HigherOrderOperator,
        types: Sequence[type[torch.Tensor]],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        for cls in types:
            if cls not in _OF_TRACERS and cls.__torch_dispatch__ is not _PLAIN_DISPATCH:
                return self.run_wrapped(op, args, kwargs or {})
        if FunctionalTensor in types:  # AOT is tracing, with modes that lie under ours.
            return op(*args, **kwargs or {})
        if isinstance(op, HigherOrderOperator):
            if _sets_a_generator(op) and not fake_mode_is_on():
                with self:
                    return op.py_kernels[DispatchKey.BackendSelect](*args, **kwargs or {})
            return self.run_higher_order(op, args, kwargs or {})
        if op is _DEVICE:  # Every read of a fake tensor's device is an op.
            return op(*args)
        if (hook := sys.gettrace()) not in RESTING_HOOKS or op.namespace not in ("aten", "c10d"):
            return self.run(op, args, kwargs or {})
        sys.settrace(None)
        try:
            return self.run(op, args, kwargs or {})
        finally:
            sys.settrace(sys.gettrace() or hook)

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError

    def run_wrapped(
        self, op: OpOverload | HigherOrderOperator, args: Args, kwargs: Kwargs
    ) -> object:
        """Run an op on tensor subclasses. NotImplemented lets them lower it under this mode."""
        return NotImplemented

    def run_higher_order(self, op: HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
        return op(*args, **kwargs)


def _sets_a_generator(op: HigherOrderOperator) -> bool:
    """Return whether it only runs a plain op with another random state, as DTensor's draws do."""
    return type(op).__module__ == "torch._prims.rng_prims"


def in_new_threads(mode: LocalMode) -> AbstractContextManager[None]:
    """Turn a mode on in each thread that starts inside the block.

    Modes are per thread, so a collective on a worker thread would go unseen.
    """

    def wrap(original: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
        def bootstrap(thread: threading.Thread) -> None:
            torch._C._push_on_torch_dispatch_stack(mode)
            original(thread)

        return bootstrap

    return patches.THREADS.applied(wrap)


def operands(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """Return an op's tensor arguments.

    This runs for every op, and pytree is several times slower.
    """
    found = []
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, torch.Tensor):
            found.append(arg)
        elif isinstance(arg, list | tuple) and arg and not isinstance(arg[0], int):
            found += operands(arg, {})
    return found


def with_hooks_resting(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or (hook := sys.gettrace()) not in RESTING_HOOKS:
            return original(*args, **kwargs)
        sys.settrace(None)
        try:
            return original(*args, **kwargs)
        finally:
            sys.settrace(sys.gettrace() or hook)

    return call
