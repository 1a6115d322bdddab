"""``meshtrace.load``. The graph is interpreted: nothing from the file is compiled or unpickled."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
from msgspec.structs import replace
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshtrace._torch.dispatch import local_part, pytree
from meshtrace._torch.exports import AttrKind, assign_attr
from meshtrace._torch.groups import axis_sizes
from meshtrace._torch.storages import has_data
from meshtrace.errors import FormatError, MeshtraceError, UsageError
from meshtrace.exporting import agreement, schema
from meshtrace.exporting.calls import Call, Value, as_function
from meshtrace.exporting.literals import decode, decode_op
from meshtrace.exporting.saved_meshes import bind_meshes
from meshtrace.exporting.validation import check_call, check_program, check_structure, look_up
from meshtrace.ir.words import format_mesh
from meshtrace.opaque.call_checks import restore_ties
from meshtrace.opaque.inference import prepare_refusals, refuse_gradients
from meshtrace.opaque.meshes import group_names


def load(
    path: str | os.PathLike[str], mesh: DeviceMesh, state_dict: Mapping[str, torch.Tensor]
) -> nn.Module:
    """Load what ``meshtrace.save`` wrote. Call it on every rank.

    Args:
        path: The file.
        mesh: A mesh with the saved axis names and sizes, or the part of it that the program uses.
        state_dict: As the original module's own, with DTensors where that had DTensors. The
            tensors are used as they are, not copied.

    Returns:
        This rank's module. It can be trained if the program was exported with ``training=True``.

    Raises:
        FormatError: If the file is damaged, or needs an op that this process does not have.
        UsageError: If the mesh or the state dict does not fit.

    Example:
        >>> from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        >>> layer = parallelize_module(torch.nn.Linear(4, 6), mesh["tp"], ColwiseParallel())
        >>> meshtrace.save(meshtrace.export(layer, (torch.ones(1, 4),)), "layer.mtp")
        >>> meshtrace.load("layer.mtp", mesh, layer.state_dict())(torch.ones(1, 4)).shape
        torch.Size([1, 3])
    """
    if not isinstance(mesh, DeviceMesh) or not isinstance(state_dict, Mapping):
        raise UsageError("load takes a path, a DeviceMesh and a state dict, in that order")
    program = schema.read_program(Path(path))
    try:
        check_program(program)
        reader = _Reader(program, bind_meshes(program, mesh, state_dict))
        state = reader.state(state_dict)
        constants = schema.read_constants(Path(path), program)
        agreement.require_like_own(program, constants)
        for saved in program.inputs:
            if saved.kind == "constant":
                state[saved.name] = reader.constant(saved, constants.pop(saved.name))
        return LoadedProgram(reader, state)
    except MeshtraceError:
        raise
    except Exception as error:
        if type(error) is LookupError:
            raise FormatError(path, None, f"this process does not have {error}") from None
        raise FormatError(path, None, f"damaged: {type(error).__name__}: {error}") from None


class _Reader:
    def __init__(self, program: schema.Program, meshes: list[DeviceMesh]) -> None:
        self.program, self.meshes = program, meshes
        self.device = torch.device(meshes[0].device_type)
        self.graphs: list[Callable[..., Any]] = []
        for graph in program.graphs:
            self.graphs.append(self.graph(graph))
        self.check_sizes, self.run = self.graphs[0], self.graphs[-1]
        ops = (node.op for graph in program.graphs for node in graph.nodes)
        if "higher_order::custom_backward" in ops:  # It stays eager, as in ``program.module()``.
            self.run = torch.compiler.disable(self.run)
        self.in_spec, self.out_spec = map(_tree_spec, (program.in_spec, program.out_spec))
        check_structure(program, self.in_spec, self.out_spec)
        for saved in (each for each in program.inputs if each.value != {"any": None}):
            self.decode([saved.value, saved.tensor and saved.tensor.placements])

    def decode(self, data: object, nodes: list[Value] | None = None) -> Any:
        def resolve(tag: str, number: int) -> object:
            if tag == "group":
                return look_up(self.meshes, number, "mesh").get_group().group_name
            tables: dict[str, Sequence[object]] = {
                "node": nodes or [],
                "graph": self.graphs,
                "mesh": self.meshes,
            }
            return look_up(tables[tag], number, tag)

        return decode(data, self.device, resolve)

    def graph(self, saved: schema.Graph) -> Callable[..., Any]:
        nodes = list(map(Value, range(saved.inputs)))
        calls: list[Call] = []
        for node in saved.nodes:
            kwargs = {name: self.decode(value, nodes) for name, value in node.kwargs.items()}
            calls.append((decode_op(node.op), self.decode(node.args, nodes), kwargs))
            check_call(node.op, *calls[-1])
            nodes.append(Value(len(nodes)))
        return as_function(calls, self.decode(saved.output, nodes), saved.inputs)

    def state(self, state_dict: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Tied names get one tensor, which the state dict may hold under any of them."""
        state: dict[str, torch.Tensor] = {}
        problems: list[str] = []
        training = self.program.training
        ties = {name: tied for tied in (training.ties if training else ()) for name in tied}
        for saved in self.program.inputs:
            if saved.kind != "state" or saved.name in state:
                continue
            names = ties.get(saved.name, (saved.name,))
            given = {name: state_dict[name] for name in names if name in state_dict}
            wrong = [self.mismatch(replace(saved, name=name), given[name]) for name in given]
            if not given or any(wrong):
                problems += filter(None, wrong or [f"{saved.name} is missing"])
                continue
            (first, value), *others = given.items()
            problems += (
                f"{name} is tied to {first}, and has other values"
                for name, other in others
                if not _same_values(value, other)
            )
            if saved.is_parameter:
                value = nn.Parameter(value.detach(), saved.requires_grad)
            elif saved.requires_grad:
                value = value.detach().requires_grad_()
            state |= dict.fromkeys(names, value)
        if problems := list(dict.fromkeys(problems)):
            more = [f"and {len(problems) - 10} more"] if len(problems) > 10 else []
            lines = ["the state dict does not fit the saved program:", *problems[:10], *more]
            raise UsageError("\n  ".join(lines))
        return state

    def constant(self, saved: schema.Input, data: bytes) -> torch.Tensor:
        assert saved.tensor is not None
        dtype = self.decode({"torch": saved.tensor.dtype})
        flat = (
            torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        )
        value = flat.reshape(cast(list[int], saved.tensor.shape)).to(self.device)
        if saved.tensor.mesh is None:
            return value
        return DTensor.from_local(value, self.meshes[saved.tensor.mesh])

    def mismatch(self, saved: schema.Input, value: object) -> str | None:
        """Return what is wrong with a weight or an argument, if anything."""
        wanted, name = saved.tensor, saved.name
        if wanted is None:
            exported = value if saved.value == {"any": None} else self.decode(saved.value)
            same = not torch.is_tensor(value) and value == exported
            return None if same else f"{name} was exported as {exported!r}, and is {value!r}"
        if not isinstance(value, torch.Tensor):
            return f"{name} must be a tensor, and is a {type(value).__name__}"
        if wanted.mesh is None and isinstance(value, DTensor):
            return f"{name} must be a plain tensor, and is a DTensor"
        if wanted.mesh is not None:
            mesh, placements = self.meshes[wanted.mesh], self.decode(wanted.placements)
            where = f"{name} must be a DTensor with {placements} on {format_mesh(axis_sizes(mesh))}"
            if not isinstance(value, DTensor):
                return f"{where}, and is a plain tensor"
            if value.device_mesh != mesh or value.placements != placements:
                own = format_mesh(axis_sizes(value.device_mesh))
                return f"{where}, and has {value.placements} on {own}"
            if group_names(value.device_mesh) != group_names(mesh):
                return f"{name} is on another mesh than the one given, with other process groups"
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype != wanted.dtype or not _fits(value.shape, wanted.shape):
            return f"{name} must be {wanted.dtype}{wanted.shape}, and is {dtype}{list(value.shape)}"
        return f"{name} is on the meta device, so it has no values" if value.is_meta else None


def _same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = local_part(one), local_part(other)
    return not has_data(one) or one.is_set_to(other) or torch.equal(one, other)


def _fits(shape: torch.Size, wanted: Sequence[schema.Size]) -> bool:
    def fits(size: int, rule: schema.Size) -> bool:
        if isinstance(rule, tuple):
            # Export assumes 2 or more while it traces, but does not hold its callers to that.
            return (rule[0] <= 2 or size >= rule[0]) and (rule[1] is None or size <= rule[1])
        return rule in (None, size)

    return len(shape) == len(wanted) and all(map(fits, shape, wanted))


def _tree_spec(text: str) -> pytree.TreeSpec:
    def check(node: dict[str, Any]) -> dict[str, Any]:
        # torch would import whatever module these name.
        if "__enum__" in node or "default_factory_module" in node:
            raise LookupError("a safe way to read a defaultdict or an enum key")
        if isinstance(node.get("context"), str) and "__enum__" in node["context"]:
            raise LookupError("a safe way to read an enum key")
        if node.get("type") and node["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            raise LookupError(f"the container {node['type']!r}; import its module first")
        return node

    json.loads(text, object_hook=check)
    return pytree.treespec_loads(text)


class LoadedProgram(nn.Module):
    def __init__(self, reader: _Reader, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._reader = reader
        for saved in reader.program.inputs:
            if saved.is_parameter:
                assign_attr(state[saved.name], self, saved.name, AttrKind.PARAMETER)
            elif saved.kind != "argument":
                assign_attr(
                    state[saved.name], self, saved.name, AttrKind.BUFFER, saved.kind == "state"
                )
        if reader.program.training is None:
            prepare_refusals()
            self.register_forward_hook(refuse_gradients)
        else:
            restore_ties(self, reader.program.training)
            super().train(reader.program.training.mode)

    def train(self, mode: bool = True) -> Self:
        """Refuse to change the mode.

        Like any exported module, it cannot leave the mode that its graph has baked in.
        """
        training = self._reader.program.training
        if training is not None and mode != training.mode:
            name = "train" if mode else "eval"
            raise NotImplementedError(
                f"Calling {name}() is not supported: export the module again after its {name}()"
            )
        return super().train(mode)

    def forward(self, *args: object, **kwargs: object) -> Any:
        reader = self._reader
        positional, named = reader.in_spec.children()
        try:
            leaves = reader.in_spec.flatten_up_to((args, kwargs))
        except ValueError:
            raise UsageError(
                f"the program was exported with {positional.num_children} positional arguments and "
                f"the keywords {named.context}; call it with arguments of the same structure"
            ) from None
        given, inputs = iter(leaves), []
        for saved in reader.program.inputs:
            if saved.kind != "argument":
                inputs.append(functools.reduce(getattr, saved.name.split("."), self))
                continue
            inputs.append(next(given))
            if problem := reader.mismatch(saved, inputs[-1]):
                raise UsageError(f"the argument {problem}")
        if reader.program.training is not None:
            names = (saved.name for saved in reader.program.inputs)
            reader.program.training.require_still_frozen(zip(names, inputs, strict=True))
        reader.check_sizes(*inputs)
        return pytree.tree_unflatten(reader.run(*inputs), reader.out_spec)
