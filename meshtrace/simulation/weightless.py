"""Run a program on tensors that have shapes and no data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import frames, patches
from meshtrace._torch.c10d import WRAP_PENDING, AsyncCollectiveTensor, FakeWork
from meshtrace._torch.comm_ops import communicates, role_of
from meshtrace._torch.dispatch import (
    PIN_MEMORY,
    FakeTensor,
    OpOverload,
    disable_current_modes,
    fake_mode_is_on,
    tree_map_only,
)
from meshtrace._torch.modes import (
    Args,
    Kwargs,
    LocalMode,
    in_new_threads,
    operands,
)
from meshtrace._torch.patching import together
from meshtrace.simulation.fakes import Fakes, move_generator
from meshtrace.simulation.loaders import without_workers
from meshtrace.simulation.quick_fakes import QuickFakes

_CPU = torch.device("cpu")
_LARGEST_CONSTANT = 8192


class WeightlessMode(LocalMode):
    def __init__(self) -> None:
        super().__init__()
        self.fakes = Fakes(
            largest_constant=_LARGEST_CONSTANT,
            allow_non_fake_inputs=True,
            shape_env=ShapeEnv(),
            static_shapes=True,
        )
        self.off_meta_copies = WeakIdKeyDictionary()
        self.quick = QuickFakes(self.fakes)

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if fake_mode_is_on():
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
        if op is WRAP_PENDING:
            return AsyncCollectiveTensor(args[0])  # Its fake kernel would lose the wait.
        if op is PIN_MEMORY:  # It has no fake kernel.
            op, args, kwargs = torch.ops.aten.clone.default, args[:1], {}
        if op.overloadpacket is torch.ops.aten.set_ and any(map(_has_bytes, args)):
            return self.set_from_bytes(op, args, kwargs)
        if role_of(op) == "wait":
            return args[0]
        if communicates(op):
            # What the peers would have sent is not known, so no result may keep a value.
            for tensor in tensors:
                self.fakes.forget_value(tensor)
            if op.namespace == "c10d":
                return _in_place_result(op, args)
        move_generator(op, args, kwargs)
        return self.quick.run(op, args, kwargs)

    def arange(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        kwargs = {**kwargs, "device": _CPU} if "out" not in kwargs else kwargs
        with self.fakes:
            fake = op(*args, **kwargs)
        known = "out" not in kwargs and all(type(arg) is int for arg in args)
        if not known or fake.is_floating_point() or fake.numel() > _LARGEST_CONSTANT:
            return fake
        values = op(*args, **kwargs)
        with self.fakes:
            return torch.ops.aten.lift_fresh.default(values)

    def set_from_bytes(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """``torch.load`` puts a file's bytes under a new tensor. Ours takes only their size."""
        tensor, storage, *layout = args
        if not isinstance(tensor, FakeTensor):
            return op(*args, **kwargs)
        real = op(torch.empty(0, dtype=tensor.dtype), storage, *layout, **kwargs)
        self.fakes.forget_value(tensor)
        with self.fakes:
            op(tensor, torch.UntypedStorage(storage.nbytes(), device="meta"), *layout, **kwargs)
        if self.fakes.may_turn_const(real):
            tensor.constant = real.clone()
            self.fakes.fake_tensor_converter.add_constant_storage_mapping(tensor)
        return tensor

    def off_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        """A meta tensor stands for one that the job has on its device."""
        if type(tensor) is FakeTensor or not tensor.is_meta:
            return tensor
        if tensor not in self.off_meta_copies:
            with self.fakes:
                self.off_meta_copies[tensor] = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU
                )
        return self.off_meta_copies[tensor]


def _called_for_bookkeeping() -> bool:
    caller = frames.caller_of_op()
    return caller is not None and any(part.runs(caller) for part in frames.BOOKKEEPING)


def _has_bytes(value: object) -> bool:
    return isinstance(value, torch.UntypedStorage) and value.device.type != "meta"


def _in_place_result(op: OpOverload, args: Args) -> object:
    """A c10d op returns its first argument and a Work, only the Work, or nothing."""
    returns = len(op._schema.returns)
    work = FakeWork().boxed()
    return (args[0], work) if returns == 2 else work if returns else None


def _swapping(fakes: Fakes, swap: Callable[..., None]) -> Callable[..., None]:
    """``Module.to`` swaps fake parameters, which any other reference to them forbids."""

    def swap_tensors(*pair: torch.Tensor) -> None:
        fakes.fake_tensor_converter.tensor_memo.clear()
        for tensor in pair:
            fakes.forget_value(tensor)
        if type(pair[0]) is type(pair[1]) is FakeTensor and frames.CONVERT.runs(sys._getframe(1)):
            pair[0].data = pair[1]  # It converts real ones so.
        else:
            swap(*pair)

    return swap_tensors


def _drawn_once(tensor: torch.Tensor, *_: object, generator: Any = None) -> torch.Tensor:
    with torch.no_grad():
        return tensor if isinstance(tensor, DTensor) else tensor.normal_(generator=generator)


def _copying_real(original: Callable[..., object]) -> Callable[..., object]:
    """A real tensor, such as a mesh's ranks, is copied by storage, which a fake cannot take."""

    def __deepcopy__(tensor: torch.Tensor, memo: dict[int, object]) -> object:
        with disable_current_modes() if type(tensor) is torch.Tensor else nullcontext():
            return original(tensor, memo)

    return __deepcopy__


def _without_modes(original: Callable[..., object]) -> Callable[..., object]:
    def __getitem__(storage: torch.UntypedStorage, index: object) -> object:
        with disable_current_modes():
            return original(storage, index)

    return __getitem__


def _checking_fakes(original: Callable[..., object]) -> Callable[..., object]:
    def process_runtime_tangent(
        tangent: object, meta: object, *args: object, **kwargs: object
    ) -> object:
        is_wrong = type(tangent) is FakeTensor and hasattr(meta, "original_subclass_type")
        if is_wrong and not fake_mode_is_on():
            with disable_current_modes():
                tangent = torch.empty(0)  # torch refuses a real one, and says what to do.
        return original(tangent, meta, *args, **kwargs)

    return process_runtime_tangent


def working_without_data(fakes: Fakes) -> AbstractContextManager[None]:
    """The parts of torch that would fail on fake tensors."""
    return together(
        patches.SWAP_FAKES.applied(partial(_swapping, fakes)),
        patches.SKIP_TRUNC_NORMAL.applied(lambda _: _drawn_once),
        patches.COPY_REAL.applied(_copying_real),
        without_workers(),
        patches.SLOW_ENCODER.applied(lambda _: False),
        patches.STORAGE_BYTES.applied(_without_modes),
        patches.FAKE_TANGENTS.applied(_checking_fakes),
    )


@contextmanager
def weightless(mode: WeightlessMode | None = None) -> Iterator[None]:
    """Inside the block, every new tensor is fake and on the CPU, whatever device was asked for."""
    mode = mode or WeightlessMode()
    with working_without_data(mode.fakes), in_new_threads(mode), mode:
        yield
