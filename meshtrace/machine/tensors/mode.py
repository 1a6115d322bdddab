"""The dispatch mode that keeps counters, seeds and token ids real, and weights fake.

An op on real tensors runs as usual, unless its result would be large. An op with a fake operand
gives fake floats, and real integers that are marked as made up.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch import frames
from meshtrace._torch.c10d import WRAP_PENDING, AsyncCollectiveTensor
from meshtrace._torch.comm_ops import communicates, role_of, tensors_in
from meshtrace._torch.dispatch import (
    CAST,
    CPU_ATTENTION,
    NEEDS_VALUES,
    PIN_MEMORY,
    READ_SCALAR,
    UNSCALE_GRADIENTS,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    disable_current_modes,
    fake_mode_is_on,
    has_cpu_kernel,
    tree_map_only,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands
from meshtrace.machine.tensors import marks, stand_ins
from meshtrace.machine.tensors.fakes import Fakes, move_generator
from meshtrace.machine.tensors.marks import has_data, is_float, is_small
from meshtrace.machine.tensors.origins import Origin
from meshtrace.machine.tensors.quick_fakes import QuickFakes

aten = torch.ops.aten
_CPU = torch.device("cpu")
#: A product of placeholders with more elements than this is not worth computing.
_MAX_FACTOR = 1 << 14
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_}
_SIZED_BY_A_MASK = {aten.nonzero, aten.masked_select, aten.index}
#: Gets the values that Python is about to read, and gives those that it will.
#: It is also given the tensors that they are of, and their origin if they are made up.
Reader = Callable[[torch.Tensor, Sequence[torch.Tensor], Origin | None], torch.Tensor]


class Peers(Protocol):
    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object: ...

    def settle(self, tensors: Sequence[torch.Tensor]) -> None:
        """Wait for whatever is still on its way into these tensors."""


@cache
def _makes_a_tensor(op: OpOverload) -> bool:
    """Whether it takes nothing but shapes from its operands."""
    takes_none = not any("Tensor" in str(each.type) for each in op._schema.arguments)
    return bool(takes_none or op._opname.endswith("_like") or op._opname.startswith("new_"))


class ValuesMode(LocalMode):
    def __init__(self, *, keeps_weights: bool, has_placeholders: bool = False) -> None:
        super().__init__()
        self.keeps_weights, self._has_placeholders = keeps_weights, has_placeholders
        self._own_devices = ("cpu",) if has_placeholders else ("cpu", "meta")
        #: If the meta device stands for the rank's: a fake for each tensor that is there already.
        self._off_meta = WeakIdKeyDictionary() if has_placeholders else None
        self.fakes = Fakes(allow_non_fake_inputs=True)
        self.peers: Peers | None = None
        self.reader: Reader = lambda values, tensors, origin: values
        self._quick = QuickFakes(self.fakes)

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if fake_mode_is_on():
            return op(*args, **kwargs)
        device = kwargs.get("device")
        if device is not None and device.type not in self._own_devices:
            kwargs = {**kwargs, "device": (device := _CPU)}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if op is PIN_MEMORY:
            op, args, kwargs = aten.clone.default, args[:1], {}
        if op is WRAP_PENDING:
            return AsyncCollectiveTensor(args[0])
        tensors = operands(args, kwargs)
        if self._off_meta is not None and any(map(_is_on_meta, tensors)):
            args, kwargs = tree_map_only(torch.Tensor, self._on_own_device, (args, kwargs))
            tensors = operands(args, kwargs)
            if op is aten.lift_fresh.default:
                return args[0]
        if self.peers is not None:
            if not op.is_view:
                self.peers.settle(tensors)
            if role_of(op) == "wait":
                return args[0]
            if communicates(op) and role_of(op) not in ("unknown", "one-sided"):
                return self.peers.run(op, args, kwargs)
        if op is READ_SCALAR and not args[0].is_meta:
            return self.read(args[0]).item()
        is_meta = list(map(_is_on_meta, tensors))
        if any(is_meta) if device is None else device.type == "meta":
            return self._on_meta(op, args, kwargs)
        if _makes_a_tensor(op) and op._schema.returns and not op._schema.is_mutable:
            return self._make(op, args, kwargs)
        if any(is_meta):
            return op(*args, **kwargs)  # It raises, as copying out of a meta tensor does.
        if op is UNSCALE_GRADIENTS and not self.keeps_weights:
            return None  # No gradient overflows, so a GradScaler takes every step.
        if op.overloadpacket in _SIZED_BY_A_MASK:
            args = self._with_masks_read(op, args)
        if any(type(tensor) is FakeTensor for tensor in tensors):
            return self._with_fakes(op, args, kwargs, tensors)
        return self._on_data(op, args, kwargs, tensors)

    def run_higher_order(self, op: HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
        if self.keeps_weights or fake_mode_is_on():
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, self.fake_like, (args, kwargs))
        return op(*args, **kwargs)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the values of a tensor, for Python to look at."""
        if type(tensor) is FakeTensor:
            return self.reader(stand_ins.stand_in(tensor), [tensor], marks.origin_here("value"))
        if self.peers is not None:
            self.peers.settle([tensor])
        return self.reader(tensor, [tensor], marks.origin_of([tensor]))

    def fake_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is FakeTensor:
            return tensor
        if tensor.layout is not torch.strided:
            return self.fakes.from_tensor(tensor)
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self.fakes, meta, _CPU)

    def without_values(self, tensor: torch.Tensor, *, contiguous: bool = False) -> torch.Tensor:
        """Return a fake like this tensor, for callers outside of an op."""
        with disable_current_modes():
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return self.fake_like(meta if contiguous else tensor)

    def on_fakes(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Return the op's result with no values at all.

        An operand that it returns is given back.
        """
        given: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def faked(tensor: torch.Tensor) -> torch.Tensor:
            fake = self.fake_like(tensor)
            given[id(fake)] = (fake, tensor)
            return fake

        if any(type(tensor) is not FakeTensor for tensor in operands(args, kwargs)):
            args, kwargs = tree_map_only(torch.Tensor, faked, (args, kwargs))
        result = self._quick.run(op, args, kwargs)
        if not given or not op._schema.is_mutable:
            return result
        for fake, tensor in given.values():
            if fake.shape != tensor.shape:
                tensor.resize_(fake.shape)
        return tree_map_only(torch.Tensor, lambda t: given.get(id(t), (t, t))[1], result)

    def _on_own_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._off_meta is None or not _is_on_meta(tensor):
            return tensor
        if tensor not in self._off_meta:
            self._off_meta[tensor] = self.fake_like(tensor)
        return self._off_meta[tensor]

    def _on_meta(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        # A copy of a fake's storage arrives as one of bytes on the meta device.
        if op is aten.copy_.default and (
            type(args[0]) is FakeTensor or args[1].dtype is torch.uint8
        ):
            return args[0]

        def plain(fake: FakeTensor) -> torch.Tensor:
            return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")

        args, kwargs = tree_map_only(FakeTensor, plain, (args, kwargs))
        return op(*args, **kwargs)

    def _make(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Run a factory op.

        Floats that torch makes for itself are weights, gradients or buffers, and so are fake.
        """
        fake = self.on_fakes(op, args, kwargs)
        if not isinstance(fake, torch.Tensor):
            return fake
        may_be_fake = not self.keeps_weights and fake.numel() > 1
        if may_be_fake and (not is_small(fake) or (is_float(fake) and not _user_is_calling())):
            move_generator(op, args, kwargs)
            return fake
        if "empty" in op._opname and fake.layout is torch.strided:
            return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype).fill_(0)
        args = [_blank(a) if isinstance(a, torch.Tensor) and not has_data(a) else a for a in args]
        return op(*args, **kwargs)

    def _with_masks_read(self, op: OpOverload, args: Args) -> Args:
        """Return an op's arguments with their masks read, since the result's size tells Python
        about a mask.
        """
        if op.overloadpacket is not aten.index:
            return [*args[:-1], self.read(args[-1])]
        indices: list[torch.Tensor | None] = []
        for index in args[1]:
            if index is None or index.dtype not in (torch.bool, torch.uint8) or not index.dim():
                indices.append(index)
                continue
            indices += self.read(index).nonzero(as_tuple=True)
            marks.mark(indices[-1], marks.origin_of([index]))  # type: ignore[arg-type]
        return [args[0], indices]

    def _on_data(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> object:
        if op.is_view or op is aten.lift_fresh.default:
            return op(*args, **kwargs)
        lacks_a_kernel = op.namespace != "prim" and tensors and not has_cpu_kernel(op)
        if lacks_a_kernel or (self._has_placeholders and _is_costly(op, tensors)):
            return self._made_up(op, args, kwargs, tensors)
        if not (self.keeps_weights or op._schema.is_mutable or _is_surely_small(args, tensors)):
            with contextlib.suppress(Exception):  # The real op will say what is wrong, if any.
                fake, largest = self.on_fakes(op, args, kwargs), max(map(torch.numel, tensors))
                # Integers that do not grow are data which the script has loaded anyway.
                if not all(
                    is_small(each) or (not is_float(each) and each.numel() <= largest)
                    for each in tensors_in(fake)
                ):
                    return fake
        origin = marks.origin_of(tensors)
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            if not self._may_be_ours(error, op, origin):
                raise
            return self._made_up(op, args, kwargs, tensors)
        if origin is None:
            return result
        if op.overloadpacket in _OVERWRITING:
            marks.mark_overwritten(args[0], marks.origin_of(tensors[1:]))
            return result
        for tensor in (*tensors_in(result), *written_tensors(op, args, kwargs)):
            marks.mark(tensor, origin)
        if not op._schema.returns or isinstance(result, torch.Tensor | list | tuple):
            return result
        return self._scalar(result, tensors, origin)

    def _may_be_ours(self, error: Exception, op: OpOverload, origin: Origin | None) -> bool:
        """Return whether an op may have failed only on made-up values, or for lack of a GPU."""
        if op.namespace not in ("aten", "prim") and not self.keeps_weights:
            return True
        is_made_up = origin is not None or self._has_placeholders
        has_fixed_size = (
            op.overloadpacket is aten.index or torch.Tag.dynamic_output_shape not in op.tags
        )
        return is_made_up and has_fixed_size and isinstance(error, IndexError | RuntimeError)

    def _scalar(self, value: object, tensors: list[torch.Tensor], origin: Origin) -> object:
        """Pass on as a read the result of an op such as ``equal``, which gives Python a bool
        directly.
        """
        if type(value) is not bool:
            return value
        return self.reader(torch.tensor(value), tensors, origin).item()

    def _with_fakes(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> object:
        if op.is_view:
            return self.on_fakes(op, args, kwargs)
        if op.overloadpacket is aten.set_ and not isinstance(args[-1], FakeTensor):
            return self._set_to_data(op, args, kwargs)
        try:
            return self._made_up(op, args, kwargs, tensors)
        except NEEDS_VALUES:
            origin = marks.origin_here("value")
            result = self._on_stand_ins(op, args, kwargs)
        if not tensors_in(result):
            return self._scalar(result, tensors, origin)

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            marks.mark(tensor, origin)
            return self.fake_like(tensor) if is_float(tensor) else tensor

        return tree_map_only(torch.Tensor, kept, result)

    def _set_to_data(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Run ``set_`` on a fake tensor, which takes only the size of a real storage."""

        def faked(value: object) -> object:
            if isinstance(value, torch.UntypedStorage) and value.device.type != "meta":
                return torch.UntypedStorage(value.nbytes(), device="meta")
            return value

        return self.on_fakes(op, [faked(arg) for arg in args], kwargs)

    def _on_stand_ins(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = tree_map_only(FakeTensor, stand_ins.stand_in, (args, kwargs))
        return op(*args, **kwargs)

    def _made_up(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> object:
        result = self.on_fakes(op, args, kwargs)
        move_generator(op, args, kwargs)
        if op._schema.is_mutable:
            self._make_up_writes(op, args, kwargs, tensors)
            return result
        made = tensors_in(result)
        if all(is_float(tensor) or not is_small(tensor) for tensor in made):
            return result
        if stand_ins.is_choice(op):
            kind = "choice"
        else:
            kind = "finite" if stand_ins.tests_finiteness(op, args) else "value"
        origin, values = marks.origin_here(kind), None
        if torch.Tag.pointwise in op.tags or op is CAST:
            with contextlib.suppress(RuntimeError):
                values = self._on_stand_ins(op, args, kwargs)

        def real(fake: torch.Tensor) -> torch.Tensor:
            if is_float(fake) or not is_small(fake):
                return fake
            tensor = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype).fill_(0)
            if kind == "choice":
                tensor.copy_(stand_ins.balanced_choice(op, args, kwargs, tensor))
            elif isinstance(values, torch.Tensor):
                tensor.copy_(values)
            marks.mark(tensor, origin)
            return tensor

        return tree_map_only(torch.Tensor, real, result)

    def _make_up_writes(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> None:
        """Fill the real tensors that an op with fake operands writes to.

        A real tensor cannot turn fake, so it gets what the op would make of the stand-ins.
        """
        written = written_tensors(op, args, kwargs)
        if not (real := [tensor for tensor in written if has_data(tensor)]):
            return
        is_done = False
        if len(real) == len(written) and all(map(is_small, tensors)):
            with contextlib.suppress(RuntimeError, IndexError):
                self._on_stand_ins(op, args, kwargs)
                is_done = True
        origin = marks.origin_here("value")
        for tensor in real:
            if not is_done:
                tensor.fill_(is_float(tensor))
            marks.mark(tensor, origin)


def _is_costly(op: OpOverload, tensors: Sequence[torch.Tensor]) -> bool:
    is_product = op.overloadpacket in flop_registry or op is CPU_ATTENTION
    return is_product and any(is_float(t) and t.numel() > _MAX_FACTOR for t in tensors)


def _is_on_meta(tensor: torch.Tensor) -> bool:
    return type(tensor) is not FakeTensor and tensor.is_meta


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=like.dtype).expand(like.shape)


def _user_is_calling() -> bool:
    caller = frames.caller_of_op()
    return caller is not None and frames.is_user_file(frames.file_of(caller))


def _is_surely_small(args: Args, tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether an op's result must be small.

    It is never larger than the product of all sizes that go in.
    """
    numbers = (n for arg in args for n in (arg if isinstance(arg, list | tuple) else [arg]))
    sizes = (*map(torch.numel, tensors), *(n for n in numbers if type(n) is int))
    return math.prod(size for size in sizes if size > 1) <= marks.MAX_FLOATS
