"""Source text that evaluates to an equal spec, placement or mesh.

FX drops any global that belongs to torch, so torch's classes are named in full.
"""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from meshtrace._torch.dtensor import (
    DTensorSpec,
    MaskBuffer,
    MaskPartial,
    NormPartial,
    ShardOrderEntry,
    StridedShard,
    TensorMeta,
)
from meshtrace.errors import UsageError
from meshtrace.opaque.meshes import Description, live_mesh

#: The constructor's arguments, which are attributes of the same name.
FIELDS: dict[type, tuple[str, ...]] = {
    Shard: ("dim",),
    Replicate: (),
    Partial: ("reduce_op",),
    StridedShard: ("dim", "split_factor"),
    NormPartial: ("norm_type",),
    MaskPartial: ("reduce_op", "mask_buffer", "offset_shape", "offset_dim"),
    TensorMeta: TensorMeta._fields,
    ShardOrderEntry: ShardOrderEntry._fields,
    DTensorSpec: ("mesh", "placements", "tensor_meta"),
}
#: Placements of the user's that have no repr of their own, by the name that graphs know them by.
_held: dict[str, Placement] = {}

_buffer_numbers = WeakIdKeyDictionary()
_buffers: weakref.WeakValueDictionary[int, MaskBuffer] = weakref.WeakValueDictionary()
_next_number = itertools.count()


def mask_buffer(number: int) -> MaskBuffer:
    """Return the buffer for a masked partial's repr.

    Masked partials are equal only if they share a buffer, so a repr must find the same one.
    """
    return _buffers.setdefault(number, MaskBuffer())


def fx_repr(obj: object) -> tuple[str, dict[str, object]]:
    """Write a value as source text that evaluates to an equal value.

    Args:
        obj: A spec, a placement, a mesh, an object with ``__fx_repr__``, or a tuple or list of
            these and of plain constants.

    Returns:
        ``(source, globals)`` such that ``eval(source, {"torch": torch, **globals}) == obj``.

    Raises:
        UsageError: If the value has no FX repr, or holds a symbolic size.

    Example:
        >>> meshtrace.opaque.fx_repr(torch.distributed.tensor.Shard(1))
        ('torch.distributed.tensor.placement_types.Shard(dim=1)', {})
    """
    names: dict[str, object] = {}
    return _source(obj, names), names


def replacing_repr(stock: Callable[[object], object] | None) -> Callable[[object], object]:
    """Return an ``__fx_repr__`` for one of torch's classes.

    A user's subclass keeps what it inherited.
    """
    return lambda self: fx_repr(self) if stock is None or type(self) in FIELDS else stock(self)


def fields_of(obj: object) -> dict[str, object]:
    """Return the fields that a repr shows.

    A spec's shard order is given only where it is not what the placements imply.
    """
    fields = {name: getattr(obj, name) for name in FIELDS[type(obj)]}
    if type(obj) is DTensorSpec:
        implied = DTensorSpec(obj.mesh, obj.placements)
        for name in ("shard_order", "use_strided_shard_as_shard_order"):
            if getattr(obj, name) != getattr(implied, name):
                fields[name] = getattr(obj, name)
        if obj.tensor_meta is not None:
            meta = obj.tensor_meta
            fields["tensor_meta"] = TensorMeta(meta.shape, meta.stride, meta.dtype)
    return fields


def _source(obj: Any, names: dict[str, object]) -> str:
    cls = type(obj)
    if cls in (Shard, Replicate, Partial):
        return str(obj.__fx_repr__()[0])
    if cls in FIELDS:
        fields = fields_of(obj)
        if cls is DTensorSpec:
            fields["placements"] = tuple(_with_repr(each) for each in obj.placements)
        arguments = ", ".join(f"{name}={_source(value, names)}" for name, value in fields.items())
        return f"{cls.__module__}.{cls.__name__}({arguments})"
    if isinstance(obj, DeviceMesh):
        names["live_mesh"] = live_mesh
        return Description.of(obj).source()
    if cls is MaskBuffer:
        if obj not in _buffer_numbers:
            number = next(n for n in _next_number if n not in _buffers)
            _buffer_numbers[obj], _buffers[number] = number, obj
        names["mask_buffer"] = mask_buffer
        return f"mask_buffer({_buffer_numbers[obj]})"
    if cls in (tuple, list, torch.Size):
        items = ", ".join(_source(item, names) for item in obj)
        if cls is tuple:
            return f"({items},)" if len(obj) == 1 else f"({items})"
        return f"[{items}]" if cls is list else f"torch.Size([{items}])"
    if cls is torch.SymInt:
        if (size := obj.node.maybe_as_int()) is None:
            raise UsageError(
                f"the size {obj} is symbolic, so it cannot be a constant of a graph. "
                "Build the DTensor with DTensor.from_local instead of from a spec."
            )
        return str(size)
    if cls is float and not math.isfinite(obj):
        return f"float('{obj}')"
    if obj is None or cls in (bool, int, float, str, torch.dtype):
        return repr(obj)
    return _source_from_method(obj, names)


def _has_own_repr(cls: type) -> bool:
    """Return whether a placement's class defines its repr.

    A placement that inherits torch's repr would come back as its base class.
    """
    owner = next((base for base in cls.__mro__ if "__fx_repr__" in vars(base)), None)
    return owner is cls or (owner is not None and not owner.__module__.startswith("torch."))


class _Held:
    """A placement as a global of the graph, which keeps its class and its state."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def __fx_repr__(self) -> tuple[str, dict[str, object]]:
        new = self.placement
        for number in itertools.count():
            old = _held.setdefault(name := f"{type(new).__name__}_{number}", new)
            if old is new or (type(old) is type(new) and old == new and _state(old) == _state(new)):
                break
        return name, {name: old}


def _state(placement: Placement) -> str:
    return repr(getattr(placement, "__dict__", None))


def _with_repr(placement: Placement) -> object:
    is_known = type(placement) in FIELDS or _has_own_repr(type(placement))
    return placement if is_known else _Held(placement)


def _source_from_method(obj: Any, names: dict[str, object]) -> str:
    cls = type(obj)
    if not _has_own_repr(cls):
        raise UsageError(
            f"{cls.__qualname__} has no FX repr. Give it a method "
            "__fx_repr__(self) that returns (source, globals)."
        )
    result = obj.__fx_repr__()
    if not (isinstance(result, tuple) and list(map(type, result)) == [str, dict]):
        raise UsageError(
            f"{cls.__qualname__}.__fx_repr__ must return (source, globals): {result!r}"
        )
    for name, value in result[1].items():
        if names.setdefault(name, value) is not value:
            raise UsageError(f"two FX reprs use the global {name!r} for different objects")
    return str(result[0])
