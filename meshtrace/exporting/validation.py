"""What must hold of a saved program beyond its fields' types. Each check raises ValueError."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from meshtrace._torch.dispatch import OpOverload, pytree
from meshtrace._torch.dtensor import DTensorSpec
from meshtrace.exporting import schema
from meshtrace.exporting.backward_ops import FUNCTIONS as BACKWARDS
from meshtrace.exporting.calls import Value

_NUMBERS = (int, float, complex)
#: What may stand for a type of an op's schema. Dtypes and layouts are integers there.
_KINDS: dict[str, Any] = {
    "TensorType": _NUMBERS,
    "NumberType": _NUMBERS,
    "FloatType": _NUMBERS,
    "BoolType": int,
    "IntType": (int, torch.dtype, torch.layout, torch.memory_format),
    "StringType": str,
    "DeviceObjType": (torch.device, str),
}


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def look_up(table: Sequence[Any], index: object, kind: str) -> Any:
    require(type(index) is int and 0 <= index < len(table), f"there is no {kind} {index!r}")
    return table[index]  # type: ignore[call-overload]


def check_program(program: schema.Program) -> None:
    require(all(size > 0 for size in program.mesh.values()), "an axis of its mesh has no rank")
    roots = [program.mesh, *(each.sizes for each in program.other_meshes)]
    for root, dims in program.meshes_by_root():
        axes = [axis for _, spanned in dims for axis in spanned]
        require(axes and set(axes) <= look_up(roots, root, "mesh").keys(), f"no mesh has {axes}")
    require(len(program.graphs) >= 2, "it lacks a graph")
    for graph in (program.graphs[0], program.graphs[-1]):
        count = len(program.inputs)
        require(graph.inputs == count, f"a graph takes {graph.inputs} of its {count} inputs")
    for graph in program.graphs:
        require(0 <= graph.inputs <= 1 << 20, f"a graph has {graph.inputs} inputs")
    for each in program.inputs:
        require(each.tensor or each.kind == "argument", f"{each.name} is no tensor")
        require(not each.is_parameter or each.kind == "state", f"{each.name} is no state")
        if each.tensor is not None:
            _check_tensor(each.name, each.tensor, program)


def _check_tensor(name: str, tensor: schema.Tensor, program: schema.Program) -> None:
    require(isinstance(vars(torch).get(tensor.dtype), torch.dtype), f"{name} has no dtype")
    sizes = (size[0] if isinstance(size, tuple) else size or 0 for size in tensor.shape)
    require(all(size >= 0 for size in sizes), f"{name} has a negative size")
    if tensor.mesh is not None:
        dims = look_up(program.meshes, tensor.mesh, "mesh")
        placements = tensor.placements["tuple"]
        require(len(placements) == len(dims), f"{name} lacks a placement for each axis")


def check_structure(
    program: schema.Program, inputs: pytree.TreeSpec, outputs: pytree.TreeSpec
) -> None:
    arguments = sum(each.kind == "argument" for each in program.inputs)
    require(inputs.num_children == 2 and inputs.num_leaves == arguments, "its arguments do not fit")
    results = program.graphs[-1].output
    results = results.get("tuple") if isinstance(results, dict) else results
    require(
        isinstance(results, list) and len(results) == outputs.num_leaves, "its results do not fit"
    )


def check_call(
    name: str, op: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, object]
) -> None:
    """Raise unless an op has arguments of these kinds. The op itself judges their values."""
    namespace, _, rest = name.partition("::")
    if namespace == "meshtrace":
        try:
            given = inspect.signature(op).bind(*args, **kwargs).arguments
        except TypeError:
            given = {}
        specs = [given.get("spec"), *filter(None, [given.get("grad_spec")])]
        fits = all(map(_is_a_spec, specs)) and isinstance(args[0], Value)
    elif isinstance(op, OpOverload):
        formals = op._schema.arguments
        positional = [each.name for each in formals if not each.kwarg_only]
        given = dict(zip(positional, args, strict=False))
        fits = len(args) <= len(positional) and given.keys().isdisjoint(kwargs)
        given |= kwargs
        fits &= given.keys() <= {each.name for each in formals}
        for each in formals:
            is_given = each.name in given
            fits &= _is_a(given[each.name], each.type) if is_given else each.has_default_value()
    elif rest in _GRAPH_INPUTS:
        try:
            count = _GRAPH_INPUTS[rest](*args, **kwargs)
        except TypeError:
            count = -1
        graphs = [each for each in args if hasattr(each, "inputs")]
        has_a_name = rest not in BACKWARDS or any(type(each) is str for each in args[2:3])
        fits = has_a_name and bool(graphs) and all(each.inputs == count for each in graphs)
        if fits and rest in BACKWARDS:
            fits = _gives_gradients(graphs[0], len(args[3]) if rest == "custom_backward" else 1)
    else:
        fits = True
    require(fits, f"{name} has other arguments")


def _is_a_spec(spec: object) -> bool:
    if not (isinstance(spec, DTensorSpec) and isinstance(spec.mesh, DeviceMesh)):
        return False
    are_placements = all(isinstance(each, Placement) for each in spec.placements)
    return are_placements and len(spec.placements) == spec.mesh.ndim


def _gives_gradients(graph: Any, count: int) -> bool:
    results = graph.results
    is_whole = isinstance(results, tuple) and len(results) == count
    return is_whole and all(each is None or isinstance(each, Value) for each in results)


def _is_a(value: object, kind: Any) -> bool:
    if isinstance(value, Value):
        return True
    if isinstance(kind, torch.OptionalType):
        return value is None or _is_a(value, kind.getElementType())
    if isinstance(kind, torch.ListType):
        items = value if isinstance(value, list | tuple) else [value]
        return all(_is_a(each, kind.getElementType()) for each in items)
    return kind.kind() not in _KINDS or isinstance(value, _KINDS[kind.kind()])


def _values(items: Any) -> int:
    """Return the length of a list of tensors, or a number far below 0."""
    is_list = isinstance(items, list | tuple) and all(isinstance(each, Value) for each in items)
    return len(items) if is_list else -1 << 20


#: For a higher-order op: how many inputs it gives its graphs.
_GRAPH_INPUTS: dict[str, Callable[..., int]] = {
    "wrap_with_set_grad_enabled": lambda enabled, graph, *rest: len(rest),
    "wrap_with_autocast": lambda device, dtype, enabled, caches, graph, *rest: len(rest),
    "cond": lambda test, if_true, if_false, operands: len(operands),
    "while_loop": lambda test, body, carried, more: len(carried) + len(more),
    "map_impl": lambda body, rows, more: _values(rows) + len(more),
    "scan": lambda body, first, rows, more=(), **_: _values(first) + _values(rows) + len(more),
    "custom_backward": lambda graph, saved, name, inputs, outputs, dirty, frozen, absent: (
        _values(saved) + _values(outputs) + min(0, _values(inputs), _values(frozen))
    ),
    "gradient_hook": lambda graph, saved, name, tensor: _values([*saved, tensor]),
    "parameter_hook": lambda graph, saved, name, tensor, _: _values([*saved, tensor]),
}
