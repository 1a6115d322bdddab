"""An op's results without their values: blank tensors, laid out as torch's fake mode says.

A model's layers, its steps and its optimizer's loop run the same ops on the same layouts again and
again. The fake mode answers the first such call, and a recipe for its results answers the rest.

The fake mode is entered for one op at a time. Left on, it would tell torch.distributed that a
compiler is tracing, which makes eager code wait at once on every collective.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch

from meshtrace._torch.dispatch import (
    GROUPED_PRODUCT,
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    is_foreach,
    sparse_parts,
    sparse_tensor_like,
    storage_number,
    tree_map_only,
    with_modes_again,
    works_on_lists,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace._torch.storages import is_blank, mark_blank
from meshtrace.machine.tensors import blanks

_CONSTANTS = {int, bool, float, str, type(None)}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_MAX_RECIPES = 100_000
#: Makes a result from the operands.
_Recipe = Callable[[Sequence[torch.Tensor]], Any]


class _NotPlain(Exception):
    """An argument holds more than a key can tell."""


@cache
def _may_be_remembered(op: OpOverload) -> bool:
    """A custom op's fake kernel may depend on anything."""
    return op.namespace in ("aten", "fsdp", "_c10d_functional")


@cache
def _ignores_floats(op: OpOverload) -> bool:
    """Return whether an op's floats can be left out of its key.

    An optimizer's factors change with each step, and no layout depends on them.
    """
    return torch.Tag.pointwise in op.tags or works_on_lists(op)


def _key(value: Any, ignores_floats: bool) -> object:
    cls = type(value)
    if cls is int:
        return value
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            raise _NotPlain
        return value.shape, value.stride(), value.dtype, value.device
    if cls in _CONSTANTS:
        return cls, None if cls is float and ignores_floats else value
    if isinstance(value, list | tuple):
        return list, *[_key(each, ignores_floats) for each in value]
    if cls is torch.Generator:
        return cls
    raise _NotPlain


def _grouped_product(left: torch.Tensor, right: torch.Tensor, *rest: Any, **named: Any) -> Any:
    """Its meta kernel takes only bfloat16. The real ones take float32 and float16 too."""
    dtype = left.dtype if left.dtype is right.dtype else None
    if dtype not in (torch.float32, torch.float16):
        return GROUPED_PRODUCT(left, right, *rest, **named)
    return GROUPED_PRODUCT(_in_bfloat16(left), _in_bfloat16(right), *rest[:2]).to(dtype)


def _in_bfloat16(matrices: torch.Tensor) -> torch.Tensor:
    """Return matrices whose rows lie as many bytes apart, since the kernels check those."""
    strides = [1 if each == 1 else each * matrices.itemsize // 2 for each in matrices.stride()]
    return matrices.new_empty_strided(matrices.shape, strides, dtype=torch.bfloat16)


class Shapes:
    def __init__(self) -> None:
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._fakes.may_turn_const = lambda tensor: False  # type: ignore[method-assign, assignment]
        self._fakes.cache_enabled = False
        self._recipes: dict[Hashable, _Recipe] = {}
        #: The fake mode keeps its state for all threads together.
        self._turn = threading.RLock()

    def results(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        tensors: Sequence[torch.Tensor],
        device: Any,
    ) -> Any:
        """Return what an op returns, with blanks on ``device`` for the tensors that it makes.

        ``tensors`` are its operands.
        """
        if is_foreach(op) and "out" not in kwargs:
            count, *others = {len(arg) for arg in args if type(arg) is list}
            if count > 1 and not others:
                return self._place_by_place(op, args, kwargs, count)
        try:
            given = _key((*args, *kwargs.values()), _ignores_floats(op))
            key = (op, given, device, *kwargs, torch.get_default_dtype())
        except _NotPlain:
            key = None
        if (recipe := self._recipes.get(key)) is None:
            call = _FakeCall(self._fakes, device, is_pinned=bool(kwargs.get("pin_memory")))
            if kwargs.get("pin_memory"):
                kwargs = {**kwargs, "pin_memory": False}
            with self._turn:
                recipe = call.recipe(op, args, kwargs)
            is_kept = call.may_be_repeated and len(self._recipes) < _MAX_RECIPES
            if key is not None and is_kept and _may_be_remembered(op):
                self._recipes[key] = recipe
        return recipe(tensors)

    def _place_by_place(self, op: OpOverload, args: Args, kwargs: Kwargs, count: int) -> object:
        """Answer a foreach op as one call for each place in its lists, of which most are known."""
        made: list[torch.Tensor] = []
        for place in range(count):
            own = [[arg[place]] if type(arg) is list else arg for arg in args]
            tensors = operands(own, kwargs)
            made += self.results(op, own, kwargs, tensors, tensors[0].device) or ()
        return made if op._schema.returns else None

    def higher_order_results(self, op: HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
        call = _FakeCall(self._fakes, None, is_pinned=False)
        with self._turn:
            return call.recipe(op, args, kwargs)(call.operands)


class _FakeCall:
    """One call on fake tensors, and how to make its results for real ones."""

    def __init__(self, fakes: FakeTensorMode, device: Any, *, is_pinned: bool) -> None:
        self._fakes, self._device, self._is_pinned = fakes, device, is_pinned
        self.operands: list[torch.Tensor] = []
        self._given: list[torch.Tensor] = []
        #: Whether the recipe holds for all operands with these shapes and strides.
        self.may_be_repeated = True

    def recipe(self, op: OpOverload | HigherOrderOperator, args: Args, kwargs: Kwargs) -> _Recipe:
        is_plain = isinstance(op, OpOverload)
        # The rules on devices were checked, and the fake mode's own are stricter.
        self._moves = is_plain and op.namespace == "aten" and kwargs.get("device") is None
        args, kwargs = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        with with_modes_again(), self._fakes:
            result = (_grouped_product if op is GROUPED_PRODUCT else op)(*args, **kwargs)
        for tensor, fake in zip(self.operands, self._given, strict=True):
            if tensor.layout is torch.strided and tensor.shape != fake.shape:
                self.may_be_repeated = False
                _resize(tensor, fake)
        return self._recipe_for(result)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        is_a_number = tensor.is_cpu and not tensor.dim()
        device = self._device if self._moves and not is_a_number else tensor.device
        if tensor.layout is torch.strided and not tensor.is_nested:
            layout = (tensor.shape, tensor.stride(), offset := int(tensor.storage_offset()))
            size = max(blanks.span_of(*layout) * tensor.itemsize, tensor.untyped_storage().nbytes())
            meta = torch.empty(0, dtype=tensor.dtype, device="meta")
            meta.set_(torch.UntypedStorage(size, device="meta"), offset, *layout[:2])
            fake = FakeTensor(self._fakes, meta, device)
        else:
            with with_modes_again():
                fake = self._fakes.from_tensor(tensor.detach())
        self.operands.append(tensor)
        self._given.append(fake)
        return fake

    def _recipe_for(self, result: Any) -> _Recipe:
        if isinstance(result, list | tuple):
            parts, cls = list(map(self._recipe_for, result)), type(result)
            cls = list if cls is list else tuple
            return lambda tensors: cls([part(tensors) for part in parts])
        if not isinstance(result, FakeTensor):
            self.may_be_repeated &= type(result) in _CONSTANTS
            return lambda _: result
        for place, fake in enumerate(self._given):
            if fake is result:
                return lambda tensors: tensors[place]
        device = result.fake_device
        if result.layout is not torch.strided:
            self.may_be_repeated = False
            return lambda _: _sparse_blank(result, self.operands)
        layout: Any = (result.shape, result.stride(), result.dtype, device, result.storage_offset())
        storage = storage_number(result.untyped_storage())
        for place, fake in enumerate(self._given):
            if fake.layout is torch.strided and storage_number(fake.untyped_storage()) == storage:
                shift = _start_of(result) - _start_of(fake)
                return partial(_view_of, place, result.shape, result.stride(), result.dtype, shift)
        self.may_be_repeated &= not result.storage_offset()
        make = (
            partial(_pinned_blank, *layout[:3])
            if self._is_pinned
            else partial(blanks.blank, *layout)
        )
        return lambda _: make()


def _resize(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Follow an op that has resized its ``out``."""
    if is_blank(tensor):
        span = blanks.span_of(like.shape, like.stride(), int(tensor.storage_offset()))
        blanks.grow(tensor.untyped_storage(), span * tensor.itemsize)
    elif not tensor.untyped_storage().nbytes() and like.is_floating_point():
        mark_blank(tensor.untyped_storage())
        return _resize(tensor, like)
    tensor.resize_(like.shape).as_strided_(like.shape, like.stride())
    return None


def _start_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _view_of(
    place: int,
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    shift: int,
    tensors: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Return a view that starts ``shift`` bytes after the operand at ``place``."""
    base = tensors[place]
    view, offset = (
        torch.empty(0, dtype=dtype, device=base.device),
        (_start_of(base) + shift) // dtype.itemsize,
    )
    return view.set_(base.untyped_storage(), offset, shape, stride)


def _pinned_blank(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu", pin_memory=True)
    mark_blank(tensor.untyped_storage())
    return tensor


def _sparse_blank(like: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """A fake sparse tensor has no entries. This has those of the first sparse operand, if any."""
    with with_modes_again():
        indices, values = sparse_parts(like)
        device, shape = like.device, values.shape[1:]
    given = (sparse_parts(each)[0] for each in operands if each.is_sparse)
    fitting = (each.to(device) for each in given if each.size(0) == indices.size(0))
    indices = next(fitting, torch.zeros(indices.shape, dtype=torch.long, device=device))
    values = torch.empty(indices.size(1), *shape, dtype=like.dtype, device="meta")
    return sparse_tensor_like(like, indices, blanks.blank_like(values, device))
