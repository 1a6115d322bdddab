"""The kind of dispatch mode that capture is built on."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from meshtrace._compat.patching import patch

#: Modules whose frames lie between an op's caller and a mode.
PLUMBING = (
    "meshtrace.",
    "torch._dynamo.eval_frame",
    "torch._compile",
    "torch._ops",
    "torch._tensor",
    "torch.utils",
)


class LocalMode(TorchDispatchMode):
    """Sees ops on local tensors only, after DTensor and its kin have lowered theirs."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # With any other kind of mode on, torch.compile silently does nothing.

    def __torch_dispatch__(
        self,
        op: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for cls in types:
            if cls is not FakeTensor and cls.__torch_dispatch__ is not _PLAIN:  # type: ignore[attr-defined]
                return self.run_wrapped(op, args, kwargs or {})
        if isinstance(op, HigherOrderOperator):
            return self.run_higher_order(op, args, kwargs or {})
        if op is _DEVICE and type(args[0]) is FakeTensor:
            with torch._C._DisableTorchDispatch():
                return FakeTensor.__torch_dispatch__(op, types, args, kwargs or {})
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def run_wrapped(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For an op on tensor subclasses. NotImplemented lets them lower it, with us still on."""
        return NotImplemented

    def run_higher_order(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return op(*args, **kwargs)


def in_new_threads(*modes: LocalMode) -> AbstractContextManager[None]:
    """Modes are per thread, so a collective on a worker thread would go unseen."""

    def wrap(original: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
        def bootstrap(thread: threading.Thread) -> None:
            for mode in modes:
                torch._C._push_on_torch_dispatch_stack(mode)
            original(thread)

        return bootstrap

    return patch("threads", threading.Thread, "_bootstrap_inner", wrap)


_PLAIN = torch.Tensor.__torch_dispatch__
_DEVICE = torch.ops.prim.device.default


def inside_shape_inference() -> bool:
    """DTensor runs an op on fake tensors of its own to learn the shape of the result."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """An op's tensor arguments. This runs for every op, and pytree is several times slower."""
    found = []
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, torch.Tensor):
            found.append(arg)
        elif isinstance(arg, list | tuple) and arg and not isinstance(arg[0], int):
            found += operands(arg, {})
    return found
