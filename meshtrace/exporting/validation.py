"""What must hold of a saved program beyond its fields' types. Each check raises ValueError."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from meshtrace._torch.dispatch import OpOverload, pytree
from meshtrace.exporting import schema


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
    name: str, op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Raise unless an op has these arguments. Their values are for the op itself to judge."""
    if isinstance(op, OpOverload):
        formals = op._schema.arguments
        rest = formals[len(args) :]
        fits = len(args) <= sum(not each.kwarg_only for each in formals)
        fits &= kwargs.keys() <= {each.name for each in rest}
        fits &= all(each.name in kwargs or each.has_default_value() for each in rest)
        require(fits, f"{name} has other arguments")
    elif inspect.isfunction(op):
        try:
            inspect.signature(op).bind(*args, **kwargs)
        except TypeError:
            raise ValueError(f"{name} has other arguments") from None
