"""Run a program on tensors that have shapes and no data.

This is FakeTensorMode, entered for one op at a time. Left on, it would tell torch.distributed
that a compiler is tracing, which makes eager code wait at once on every collective and skip
DTensor's caches: no longer the job that the user runs.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch._C._distributed_c10d import FakeWork
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._compat.patching import is_skipped, patch
from meshtrace.tracing.capture.comm_ops import communicates, role_of
from meshtrace.tracing.capture.mode import (
    PLUMBING,
    LocalMode,
    in_new_threads,
    inside_shape_inference,
    operands,
)
from meshtrace.tracing.capture.shortcuts import quick_fake

_CPU = torch.device("cpu")
#: torch code whose tensors are bookkeeping, which it must be able to read or must keep on meta.
_BOOKKEEPING = (
    "torch.distributed.device_mesh",
    "torch.distributed._mesh_layout",
    "torch.distributed._ops.device_mesh",
    "torch.distributed.tensor._decompositions",
)
_LARGEST_CONSTANT = 8192


class _Fakes(FakeTensorMode):
    def may_turn_const(self, tensor: torch.Tensor) -> bool:
        """Also keep the values of short integer tensors, such as a list of ranks."""
        if isinstance(tensor, FakeTensor) or tensor.is_meta or tensor.is_sparse:
            return False
        return bool(tensor.numel() <= (1 if tensor.is_floating_point() else _LARGEST_CONSTANT))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Fakes":
        return self  # A copied module's tensors must mix with the original's.


class _Weightless(LocalMode):
    def __init__(self) -> None:
        super().__init__()
        self.fakes = _Fakes(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        self.stand_ins = WeakIdKeyDictionary()
        self.quick = not is_skipped("quick-fakes")

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if inside_shape_inference():
            return op(*args, **kwargs)
        tensors = operands(args, kwargs)
        if all(not isinstance(t, FakeTensor) or t.constant is not None for t in tensors):
            if _called_for_bookkeeping():
                args, kwargs = tree_map_only(FakeTensor, lambda t: t.constant, (args, kwargs))
                return op(*args, **kwargs)
            if op.overloadpacket is torch.ops.aten.arange:
                return self.arange(op, args, kwargs)
        if getattr(kwargs.get("device"), "type", "cpu") != "cpu":
            kwargs = {**kwargs, "device": _CPU}
        if any(type(t) is not FakeTensor and t.is_meta for t in tensors):
            args, kwargs = tree_map_only(torch.Tensor, self.off_meta, (args, kwargs))
            if op is torch.ops.aten.lift_fresh.default:
                return args[0]
        if op is torch.ops._c10d_functional._wrap_tensor_autograd.default:
            return AsyncCollectiveTensor(args[0])  # Its fake kernel would lose the wait.
        if op is torch.ops.aten._pin_memory.default:  # It has no fake kernel.
            op, args, kwargs = torch.ops.aten.clone.default, args[:1], {}
        if role_of(op) == "wait":
            return args[0]
        if communicates(op):
            # What the peers would have sent is not known, so no result may keep a value.
            for tensor in tensors:
                self.forget_value(tensor)
            if op.namespace == "c10d":
                return _in_place_result(op, args)
        if self.quick and (result := quick_fake(self.fakes, op, args, kwargs)) is not None:
            return result
        with self.fakes:
            return op(*args, **kwargs)

    def arange(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        kwargs = {**kwargs, "device": _CPU} if "out" not in kwargs else kwargs
        with self.fakes:
            fake = op(*args, **kwargs)
        known = "out" not in kwargs and all(type(arg) is int for arg in args)
        if not known or fake.is_floating_point() or fake.numel() > _LARGEST_CONSTANT:
            return fake
        values = op(*args, **kwargs)
        with self.fakes:
            return torch.ops.aten.lift_fresh.default(values)

    def forget_value(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, FakeTensor) and tensor.constant is not None:
            self.fakes.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
            tensor.constant = None

    def swapping(self, swap: Callable[..., None]) -> Callable[..., None]:
        """``Module.to`` swaps fake parameters, which the fake mode's own weak references forbid."""

        def swap_tensors(*pair: torch.Tensor) -> None:
            self.fakes.fake_tensor_converter.tensor_memo.clear()
            for tensor in pair:
                self.forget_value(tensor)
            swap(*pair)

        return swap_tensors

    def off_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        """A meta tensor stands for one that the job has on its device."""
        if type(tensor) is FakeTensor or not tensor.is_meta:
            return tensor
        if tensor not in self.stand_ins:
            with self.fakes:
                self.stand_ins[tensor] = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU
                )
        return self.stand_ins[tensor]


def _called_for_bookkeeping() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(PLUMBING):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") in _BOOKKEEPING


def _in_place_result(op: Any, args: Sequence[Any]) -> Any:
    """A c10d op returns its first argument and a Work, only the Work, or nothing."""
    returns = len(op._schema.returns)
    work = FakeWork().boxed()
    return (args[0], work) if returns == 2 else work if returns else None


def _unchanged(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return tensor


def _copying_real(original: Callable[..., Any]) -> Callable[..., Any]:
    """A real tensor, such as a mesh's ranks, is copied by storage, which a fake cannot take."""

    def __deepcopy__(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        with _disable_current_modes() if type(tensor) is torch.Tensor else nullcontext():
            return original(tensor, memo)

    return __deepcopy__


@contextmanager
def weightless() -> Iterator[None]:
    """Inside the block, every new tensor is fake and on the CPU, whatever device was asked for."""
    mode = _Weightless()
    with (
        patch("swap-fakes", torch.utils, "swap_tensors", mode.swapping),
        # It draws again until all values are in range, and only leaves meta tensors alone.
        patch("skip-trunc-normal", torch.nn.init, "_no_grad_trunc_normal_", lambda _: _unchanged),
        patch("copy-real", torch.Tensor, "__deepcopy__", _copying_real),
        in_new_threads(mode),
        mode,
    ):
        yield
