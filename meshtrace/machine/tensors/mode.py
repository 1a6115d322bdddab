"""The dispatch mode that computes counters, seeds and token ids, and leaves weights blank.

An op on tensors with values runs as usual, unless its result would be large. An op with a blank
operand gives blank floats, and integers that are marked as made up.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import nn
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
    DispatchKey,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    default_generator,
    fake_mode_is_on,
    hidden_from_modes,
    local_part,
    storage_of,
    tree_map_only,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands
from meshtrace._torch.registration import has_cpu_kernel, is_composite
from meshtrace._torch.storages import has_data, is_blank, mark_blank
from meshtrace.machine.gpu import kernels, placement
from meshtrace.machine.tensors import blanks, making_up, marks, orders, stand_ins
from meshtrace.machine.tensors.listener import Listener
from meshtrace.machine.tensors.marks import is_float, is_small
from meshtrace.machine.tensors.origins import Origin
from meshtrace.machine.tensors.shapes import Shapes

aten = torch.ops.aten
_CPU = torch.device("cpu")
#: A product of placeholders with more elements than this is not worth computing.
_MAX_FACTOR = 1 << 14
_MAX_EXPANDED, _MAX_LOADED = 1 << 24, 1 << 30
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_}
_SIZED_BY_A_MASK = {aten.nonzero, aten.masked_select, aten.index}
#: The size of their result tells Python about their operand's values.
_UNIQUE = {aten._unique2, aten.unique_consecutive}
#: Gets the values that Python is about to read, and gives those that it will.
#: It is also given the tensors that they are of, and their origin if they are made up.
Reader = Callable[[torch.Tensor, Sequence[torch.Tensor], Origin | None], torch.Tensor]


class Peers(Protocol):
    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object: ...

    def settle(self, tensors: Sequence[torch.Tensor]) -> None:
        """Wait for whatever is still on its way into these tensors."""


@cache
def _makes_a_tensor(op: OpOverload) -> bool:
    """Whether it makes one, and takes nothing but shapes from its operands."""
    takes_none = not any("Tensor" in str(each.type) for each in op._schema.arguments)
    is_factory = takes_none or op._opname.endswith("_like") or op._opname.startswith("new_")
    return bool(is_factory and op._schema.returns and not op._schema.is_mutable)


class ValuesMode(LocalMode):
    def __init__(
        self, *, keeps_weights: bool, has_gpus: bool = False, has_placeholders: bool = False
    ) -> None:
        super().__init__()
        self.keeps_weights, self._has_placeholders = keeps_weights, has_placeholders
        self._has_gpus = has_gpus
        #: With placeholders: the blank that takes the place of each meta tensor that an op has met.
        self._off_meta = WeakIdKeyDictionary()
        self.peers: Peers | None = None
        self.reader: Reader = lambda values, tensors, origin: values
        #: It is told of each read, and of its origin, before the reader is.
        self.on_read: Callable[[Origin | None], None] = lambda origin: None
        self.files = Listener()
        #: Set after the first update, from when on no two weights are equal.
        self.has_trained = False
        #: Set once stand-ins may have chosen the samples, so that batches say nothing of the job.
        self.has_made_up_order = False
        self._shapes = Shapes()

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if fake_mode_is_on() or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is WRAP_PENDING:
            return AsyncCollectiveTensor(args[0])
        if self._has_placeholders:
            args, kwargs = self._without_meta(args, kwargs)
        tensors = operands(args, kwargs)
        for tensor in tensors:
            if type(tensor) is FakeTensor:
                return op(*args, **kwargs)
            if type(tensor) is not torch.Tensor:
                self.withhold(tensor)
        if is_composite(op) and op.namespace == "aten":
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kernels.only_lays_out(op) and op is not PIN_MEMORY:
            return self._laid_out(op, args, kwargs)
        if self._has_gpus and placement.spans_devices(op, args):
            with self:
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return self.answer(op, args, kwargs, tensors)

    def answer(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        tensors: list[torch.Tensor] | None = None,
    ) -> object:
        """Return the result of an op that computes or communicates."""
        tensors = operands(args, kwargs) if tensors is None else tensors
        if op is PIN_MEMORY and args[0].is_cuda:
            return op(*args, **kwargs)  # It raises.
        if op is PIN_MEMORY and (is_blank(args[0]) or not self._has_gpus):
            op, args, kwargs = CAST, args[:1], {"pin_memory": True}
        if kwargs.get("pin_memory") and not self._has_gpus:
            kwargs = {**kwargs, "pin_memory": False}
        if self.peers is not None:
            self.peers.settle(tensors)
            if role_of(op) == "wait":
                return args[0]
            if communicates(op) and role_of(op) not in ("unknown", "one-sided"):
                return self.peers.run(op, args, kwargs)
        device = kwargs.get("device")
        if any(each.is_meta for each in tensors) if device is None else device.type == "meta":
            if device is not None:  # A GPU's kernel would hand a blank operand back to us.
                args = tree_map_only(torch.Tensor, _on_meta, args)
            return op(*args, **kwargs)
        if op is READ_SCALAR:
            return self.read(args[0]).item()
        if _makes_a_tensor(op):
            return self._make(op, args, kwargs)
        if op is UNSCALE_GRADIENTS and not self.keeps_weights:
            placement.device_of(op, args, kwargs, tensors)  # It raises if a GPU would.
            return None  # No gradient overflows, so a GradScaler takes every step.
        if op.overloadpacket in _SIZED_BY_A_MASK:
            args = self._with_masks_read(op, args, kwargs)
            tensors = operands(args, kwargs)
        if op.overloadpacket in _UNIQUE and marks.origin_of(tensors):
            origin, args = marks.origin_of(tensors), [self.read(args[0]), *args[1:]]
            marks.mark(args[0], origin)
            tensors = operands(args, kwargs)
        if op is aten.multinomial.default and orders.are_weights_of_samples(args[0]):
            return making_up.on_stand_ins(op, args, kwargs)
        if any(map(is_blank, tensors)):
            return self._with_blanks(op, args, kwargs, tensors)
        return self._on_data(op, args, kwargs, tensors)

    def run_higher_order(self, op: HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
        if self.keeps_weights or fake_mode_is_on():
            return op(*args, **kwargs)
        return self._shapes.higher_order_results(op, args, kwargs)

    def withhold(self, weight: torch.Tensor) -> None:
        """Make a weight blank, however small it is, so that a model acts alike at any size."""
        if self.keeps_weights or is_blank(weight) or not isinstance(weight, nn.Parameter):
            return
        with hidden_from_modes():
            local = local_part(weight)
            is_weight = is_float(local) and (weight.requires_grad or not is_small(local))
            if is_weight and local.layout is torch.strided and local.numel() and has_data(local):
                mark_blank(local.untyped_storage(), keeps_bytes=True)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the values of a tensor, for Python to look at."""
        if is_blank(tensor):
            return self._for_python(
                stand_ins.stand_in(tensor), [tensor], marks.origin_here("value")
            )
        if self.peers is not None:
            self.peers.settle([tensor])
        return self._for_python(tensor, [tensor], marks.origin_of([tensor]))

    def _for_python(
        self, values: torch.Tensor, tensors: Sequence[torch.Tensor], origin: Origin | None
    ) -> torch.Tensor:
        self.on_read(origin)
        if origin and not self.has_made_up_order:
            self.has_made_up_order = any(map(orders.may_choose_samples, tensors))
        return self.reader(values, tensors, origin)

    def blank_results(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        tensors: list[torch.Tensor] | None = None,
    ) -> Any:
        """Return the op's results as blanks. An in-place op returns its operand, unchanged."""
        tensors = operands(args, kwargs) if tensors is None else tensors
        device = placement.device_of(op, args, kwargs, tensors)
        return self._shapes.results(op, args, kwargs, tensors, device)

    def _laid_out(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Run an op that reads no values. It works on blanks as on any tensor."""
        if op is aten.resize_.default:
            tensor, count = args[0], math.prod(args[1])
            if is_float(tensor) and count > marks.MAX_FLOATS and not self.keeps_weights:
                mark_blank(tensor.untyped_storage())
            if is_blank(tensor):
                size = (tensor.storage_offset() + count) * tensor.itemsize
                blanks.grow(tensor.untyped_storage(), size)
        return op(*args, **kwargs)

    def _without_meta(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return an op's arguments with the rank's device in the place of the meta device."""
        if (device := kwargs.get("device")) is not None and device.type == "meta":
            kwargs = {**kwargs, "device": self._own_device()}
        if any(map(_is_on_meta, operands(args, kwargs))):
            args, kwargs = tree_map_only(_is_on_meta, self._on_own_device, (args, kwargs))
        return args, kwargs

    def _own_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self._has_gpus else _CPU

    def _on_own_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._off_meta:
            self._off_meta[tensor] = blanks.blank_like(tensor, self._own_device())
        return self._off_meta[tensor]

    def _make(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Run a factory op.

        Floats that torch makes for itself are weights, gradients or buffers, and so are blank.
        """
        if op.namespace != "aten" and not self.keeps_weights:
            return self._on_data(op, args, kwargs, operands(args, kwargs))
        try:
            made = self.blank_results(op, args, kwargs)
        except NotImplementedError:  # It has no meta kernel, as with ``from_file``.
            return op(*args, **kwargs)
        may_be_blank = (
            isinstance(made, torch.Tensor) and not self.keeps_weights and made.numel() > 1
        )
        if may_be_blank and op is aten.empty.memory_format and _is_for_loading(made):
            return blanks.zeros_on_demand(made)
        is_large = may_be_blank and not (is_small(made) or orders.is_worth_making(op, made))
        if is_large and op.overloadpacket is aten.randperm:
            orders.shuffle(made, kwargs.get("generator") or default_generator(made.device))
            return made
        if is_large or (may_be_blank and is_float(made) and not _user_is_calling()):
            making_up.advance_generator(op, args, kwargs, made.device)
            return made
        if "empty" in op._opname and made.layout is torch.strided:
            options = {"dtype": made.dtype, "pin_memory": bool(kwargs.get("pin_memory"))}
            empty = torch.empty_strided(made.shape, made.stride(), device=made.device, **options)
            return empty if empty.is_cuda else empty.fill_(0)
        return making_up.on_stand_ins(op, args, kwargs)

    def _with_masks_read(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Args:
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
            if is_blank(index):
                count = index.numel() * bool(self.read(index).as_strided((), ()))
                indices += [blanks.blank((count,), (1,), torch.long, index.device)] * index.dim()
                continue
            indices += self.read(index).nonzero(as_tuple=True)
            marks.mark(indices[-1], marks.origin_of([index]))  # type: ignore[arg-type]
        return [args[0], indices]

    def _on_data(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> object:
        is_for_a_gpu = placement.is_for_a_gpu(tensors, kwargs)
        has_a_kernel = kernels.can_compute if is_for_a_gpu else has_cpu_kernel
        lacks_a_kernel = op.namespace != "prim" and tensors and not has_a_kernel(op)
        is_costly = self._has_placeholders and _is_costly(op, tensors)
        if lacks_a_kernel or is_costly or (not self.keeps_weights and any(map(_is_vast, tensors))):
            return self._made_up(op, args, kwargs, tensors)
        if not (self.keeps_weights or op._schema.is_mutable or _is_surely_small(args, tensors)):
            with contextlib.suppress(Exception):  # The real op will say what is wrong, if any.
                made = self.blank_results(op, args, kwargs, tensors)
                largest = max(map(torch.numel, tensors), default=0)
                # Integers that do not grow are data which the script has loaded anyway.
                if not all(
                    is_small(each)
                    or (not is_float(each) and each.numel() <= largest)
                    or orders.is_worth_computing(each)
                    for each in tensors_in(made)
                ):
                    return made
        origin = marks.origin_of(tensors)
        try:
            is_custom = is_for_a_gpu and op.namespace != "aten" and not kernels.runs_as_it_is(op)
            result = kernels.run_on_host(op, args, kwargs) if is_custom else op(*args, **kwargs)
        except Exception as error:
            if not self._may_be_ours(error, op, origin):
                raise
            return self._made_up(op, args, kwargs, tensors)
        if origin is None:
            return result
        if origin.kind == "value" and (kind := stand_ins.kind_of_test(op, args)):
            origin = marks.origin_here(kind)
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
        lacks_a_dtype = self._has_gpus and isinstance(error, NotImplementedError)
        is_about_values = is_made_up and isinstance(error, IndexError | RuntimeError)
        return has_fixed_size and (is_about_values or (lacks_a_dtype and not self.keeps_weights))

    def _scalar(self, value: object, tensors: list[torch.Tensor], origin: Origin) -> object:
        """Pass on as a read the result of an op such as ``equal``, which gives Python a bool
        directly.
        """
        if type(value) is not bool:
            return value
        return self._for_python(torch.tensor(value, device=_CPU), tensors, origin).item()

    def _with_blanks(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> object:
        try:
            return self._made_up(op, args, kwargs, tensors)
        except NEEDS_VALUES:
            origin = marks.origin_here("value")
            result = making_up.on_stand_ins(op, args, kwargs)
        if op is aten.equal.default and self.has_trained and _are_two_weights(*tensors):
            result = False
        if not tensors_in(result):
            return self._scalar(result, tensors, origin)

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            marks.mark(tensor, origin)
            is_dense = tensor.layout is torch.strided
            return blanks.blank_like(tensor) if is_float(tensor) and is_dense else tensor

        return tree_map_only(torch.Tensor, kept, result)

    def _made_up(
        self, op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]
    ) -> object:
        device = placement.device_of(op, args, kwargs, tensors)
        result = self._shapes.results(op, args, kwargs, tensors, device)
        making_up.advance_generator(op, args, kwargs, device)
        if op._schema.is_mutable:
            making_up.write(op, args, kwargs, tensors)
            return result
        is_a_mask = isinstance(result, torch.Tensor) and result.dtype is torch.bool
        if is_a_mask and torch.Tag.pointwise in op.tags and not is_small(result):
            stand_ins.note_truth(result, op, args, kwargs)
        if all(is_float(tensor) or not is_small(tensor) for tensor in tensors_in(result)):
            return result
        return making_up.with_integers(op, args, kwargs, result)


def _are_two_weights(a: torch.Tensor, b: torch.Tensor) -> bool:
    are_weights = all(isinstance(each, nn.Parameter) and each.requires_grad for each in (a, b))
    return are_weights and storage_of(a) != storage_of(b)


def _is_for_loading(empty: torch.Tensor) -> bool:
    """Return whether a large, empty tensor may be about to get token ids, as by ``readinto``."""
    is_of_ids = empty.is_cpu and not is_float(empty) and empty.itemsize > 1
    return is_of_ids and not is_small(empty) and empty.nbytes <= _MAX_LOADED and _user_is_calling()


def _is_costly(op: OpOverload, tensors: Sequence[torch.Tensor]) -> bool:
    is_product = op.overloadpacket in flop_registry or op is CPU_ATTENTION
    return is_product and any(is_float(t) and t.numel() > _MAX_FACTOR for t in tensors)


def _is_vast(tensor: torch.Tensor) -> bool:
    """Return whether a few floats are expanded to very many, as the gradient of a sum is."""
    is_large = tensor.numel() > _MAX_EXPANDED and tensor.layout is torch.strided
    return is_large and is_float(tensor) and tensor.untyped_storage().nbytes() < tensor.numel()


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cuda and tensor.layout is torch.strided):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_on_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value) is not FakeTensor and value.is_meta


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
