"""The ops and argument values of a saved graph, as JSON. Only what is listed here can be named."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict

from meshtrace._torch.dispatch import HigherOrderOperator, OpOverload, schemas_of_operator
from meshtrace._torch.dtensor import MaskBuffer
from meshtrace._torch.exports import predispatch
from meshtrace._torch.opaque_types import kind_of
from meshtrace.errors import UsageError
from meshtrace.exporting.backward_ops import FUNCTIONS as BACKWARDS
from meshtrace.exporting.opaque_values import Construction, construct, construction_of, name_of
from meshtrace.opaque.dtensor_ops import KERNELS
from meshtrace.opaque.reprs import FIELDS, fields_of

_CLASSES = {cls.__name__: cls for cls in FIELDS}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_BY_MODULE = {
    operator: "getitem add sub mul floordiv truediv mod pow neg pos abs eq ne lt le gt ge and_ or_ "
    "not_ lshift rshift",
    math: "ceil floor trunc",
    builtins: "round",
    # ``vmap`` leaves these in a graph, as in FlexAttention's ``create_block_mask``.
    predispatch: "lazy_load_decompositions _vmap_increment_nesting _vmap_decrement_nesting "
    "_add_batch_dim _remove_batch_dim",
    torch: "sym_max sym_min sym_not sym_float sym_int sym_ite sym_sum",
}
_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in _BY_MODULE.items()
    for name in names.split()
}
_HIGHER_ORDER = (
    "wrap_with_set_grad_enabled",
    "wrap_with_autocast",
    "cond",
    "while_loop",
    "map_impl",
    "scan",
    "flex_attention",
)
#: These ATen ops touch files, so a saved graph may not call them.
_FILE_OPS = ("from_file", "save")


def encode_op(op: object) -> str:
    if isinstance(op, OpOverload):
        return f"{op.namespace}::{op.__name__}"
    if isinstance(op, HigherOrderOperator) and op.name() in (*_HIGHER_ORDER, *BACKWARDS):
        return f"higher_order::{op.name()}"
    for name, function in _FUNCTIONS.items():
        if function is op:
            return name
    if getattr(op, "__name__", None) == "flat_apply":
        raise UsageError("cannot save a DTensor that is built from a spec; use DTensor.from_local")
    raise UsageError(f"cannot save a graph that calls {getattr(op, '__name__', op)}")


def decode_op(name: str) -> Callable[..., object]:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if namespace == "meshtrace" and packet in KERNELS:
        return KERNELS[packet]
    if namespace == "higher_order" and rest in BACKWARDS:
        return BACKWARDS[rest]
    if namespace == "higher_order" and rest in _HIGHER_ORDER:
        return getattr(torch.ops.higher_order, rest)
    schemas = schemas_of_operator(f"{namespace}::{packet}") if packet else []
    if packet not in _FILE_OPS and any((s.overload_name or "default") == overload for s in schemas):
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    raise LookupError(f"the op {name!r}; if it is a custom op, import its module first")


def encode(value: Any, fallback: Callable[[object], object]) -> Any:
    """Return the value as JSON data.

    ``fallback`` encodes what needs context: nodes, meshes and groups.
    """
    cls = type(value)
    if value is None or cls in (bool, str) or (cls is int and abs(value) < 1 << 63):
        return value
    if cls in (int, float):
        return {cls.__name__: repr(value)}
    if cls is complex:
        return {"complex": encode([value.real, value.imag], fallback)}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if cls is torch.device:
        return {"device": value.type}
    if cls in FIELDS:
        return {cls.__name__: {k: encode(v, fallback) for k, v in fields_of(value).items()}}
    if cls is MaskBuffer:
        return None
    if isinstance(value, list | tuple):
        items = [encode(item, fallback) for item in value]
        return (
            items if isinstance(value, list) else {"size" if cls is torch.Size else "tuple": items}
        )
    if cls in (dict, immutable_dict):
        return {"dict": encode([*value.items()], fallback)}
    if cls is Construction or kind_of(cls) == "value":
        call = value if cls is Construction else construction_of(value)
        return {"value": [name_of(call.cls), *encode([call.args, call.kwargs], fallback)]}
    return fallback(value)


def decode(data: Any, device: torch.device, fallback: Callable[[str, int], object]) -> Any:
    def inner(item: object) -> Any:
        return decode(item, device, fallback)

    if isinstance(data, list):
        return list(map(inner, data))
    if type(data) is int and abs(data) >= 1 << 63:
        raise ValueError("an integer has more than 64 bits")
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in ("int", "float"):
        return int(content) if tag == "int" else float(content)
    if tag == "complex":
        return complex(*inner(content))
    if tag == "torch" and isinstance(vars(torch).get(content), _ENUMS):
        return vars(torch)[content]
    if tag == "device":
        return device if content in ("mesh", device.type) else torch.device(content)
    if tag in ("tuple", "size"):
        return (tuple if tag == "tuple" else torch.Size)(inner(content))
    if tag == "dict":
        return dict(inner(content))
    if tag == "value":
        return construct(*inner(content))
    if tag in _CLASSES:
        return _CLASSES[tag](**{name: inner(field) for name, field in content.items()})
    return fallback(tag, content)
