"""Ops on fake tensors, without the fake mode wherever the result is known.

The layers of a model, its steps and its optimizer's loop run the same ops on the same layouts again
and again. The fake mode answers the first such call. Its own cache would then take ten times as
long as making the result from what was seen.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.c10d import ALL_GATHER, REDUCE_SCATTER
from meshtrace._torch.dispatch import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    in_kernel_invocation_manager,
    storage_number,
    works_on_lists,
)
from meshtrace._torch.modes import Args, Kwargs, operands

aten = torch.ops.aten
_CPU, _META = torch.device("cpu"), torch.device("meta")
_TAKE_A_DEVICE = {aten.empty.memory_format, aten.empty_strided.default, aten._to_copy.default}
#: The meta kernels of these, and of views, say it all and are quick.
_BY_META_KERNEL = {
    *_TAKE_A_DEVICE,
    aten._unsafe_view.default,
    aten.clone.default,
    ALL_GATHER,
    REDUCE_SCATTER,
}
_CONSTANTS = (int, bool, float, str, type(None), torch.dtype, torch.device, torch.layout)
_MAX_RECIPES = 100_000
#: Makes a result from the operands.
_Recipe = Callable[[list[torch.Tensor]], object]


class _NotPlain(Exception):
    """Something holds more than a layout tells, such as a value or a symbolic size."""


@cache
def _may_be_remembered(op: OpOverload) -> bool:
    unsure = {
        torch.Tag.inplace_view,
        torch.Tag.dynamic_output_shape,
        torch.Tag.data_dependent_output,
    }
    changes_storage = op._opname in (
        "set_",
        "resize_",
        "resize_as_",
        "lift_fresh",
        "lift_fresh_copy",
    )
    return op.namespace in ("aten", "fsdp") and unsure.isdisjoint(op.tags) and not changes_storage


@cache
def _goes_by_meta_kernel(op: OpOverload) -> bool:
    """Return whether an op's meta kernel gives its result.

    A composite such as ``to`` or ``reshape`` counts as a view, and may copy or do nothing.
    """
    is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return op in _BY_META_KERNEL or (op.is_view and _may_be_remembered(op) and not is_composite)


@cache
def _ignores_floats(op: OpOverload) -> bool:
    """Return whether an op's floats can be left out of its key.

    An optimizer's factors change with each step, and no layout depends on them.
    """
    return torch.Tag.pointwise in op.tags or works_on_lists(op)


def _constant(value: object) -> _Recipe:
    return lambda _: value


class QuickFakes:
    def __init__(self, fakes: FakeTensorMode) -> None:
        self._fakes, self._is_on = fakes, patches.QUICK_FAKES.is_wanted()
        self._recipes: dict[Hashable, _Recipe | None] = {}

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if self._is_on and op.namespace == "profiler":
            return op(*args, **kwargs)  # These mark ranges, and compute nothing.
        is_by_kernel = _goes_by_meta_kernel(op)
        if not (self._is_on and (is_by_kernel or _may_be_remembered(op))):
            return self._slowly(op, args, kwargs)
        try:
            key = self._call_key(op, args, kwargs)
        except _NotPlain:
            return self._slowly(op, args, kwargs)
        if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            return self._slowly(op, args, kwargs)
        if is_by_kernel:
            return self._by_meta_kernel(op, args, kwargs)
        if recipe := self._recipes.get(key):
            with in_kernel_invocation_manager(self._fakes):
                return recipe(operands(args, kwargs))
        result = self._slowly(op, args, kwargs)
        if key not in self._recipes and len(self._recipes) < _MAX_RECIPES:
            try:
                is_same = key == self._call_key(op, args, kwargs)  # An ``out`` may be resized.
                tensors = operands(args, kwargs)
                self._recipes[key] = self._recipe(result, tensors, set()) if is_same else None
            except _NotPlain:
                self._recipes[key] = None
        return result

    def _slowly(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        with self._fakes:
            return op(*args, **kwargs)

    def _by_meta_kernel(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if op in _TAKE_A_DEVICE:
            kwargs = {**kwargs, "device": _META}
        with in_kernel_invocation_manager(self._fakes):
            result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return FakeTensor(self._fakes, result, _CPU)
        return [FakeTensor(self._fakes, part, _CPU) for part in result]

    def _call_key(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Hashable:
        given = self._key((*args, *kwargs.values()), _ignores_floats(op))
        return op, given, *kwargs, torch.get_default_dtype()

    def _key(self, value: Any, ignores_floats: bool = False) -> Hashable:
        cls = type(value)
        if cls is FakeTensor:
            if (
                value.fake_mode is not self._fakes
                or value.layout is not torch.strided
                or value._has_symbolic_sizes_strides
                or value.fake_device != _CPU
                or value.is_conj()
                or value.is_neg()
            ):
                raise _NotPlain
            return value.shape, value.stride(), value.storage_offset(), value.dtype
        if cls is int or (cls is float and ignores_floats):
            return value if cls is int else float
        if cls in _CONSTANTS or cls is torch.memory_format:
            return cls.__name__, value
        if isinstance(value, list | tuple):
            return list, *(self._key(each, ignores_floats) for each in value)
        raise _NotPlain

    def _recipe(self, result: Any, given: list[torch.Tensor], new: set[int]) -> _Recipe:
        """``new`` gathers the storages that the op has made."""
        if result is None:
            return _constant(None)
        if type(result) in (list, tuple):
            # A number beside tensors is a size, as with attention.
            parts = [
                _constant(each) if type(each) is int else self._recipe(each, given, new)
                for each in result
            ]
            cls = type(result)
            return lambda tensors: cls(part(tensors) for part in parts)
        if type(result) is not FakeTensor:
            raise _NotPlain
        self._key(result)
        fakes, storage = self._fakes, storage_number(result.untyped_storage())
        shape, stride, offset = result.shape, result.stride(), result.storage_offset()
        dtype = result.dtype
        sharing = [n for n, t in enumerate(given) if storage_number(t.untyped_storage()) == storage]
        if len(sharing) == 1 and given[sharing[0]] is result:
            return lambda tensors: tensors[sharing[0]]
        if sharing or offset or storage in new:
            raise _NotPlain
        new.add(storage)
        return lambda _: FakeTensor(
            fakes, torch.empty_strided(shape, stride, dtype=dtype, device=_META), _CPU
        )
