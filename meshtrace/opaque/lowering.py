"""From a graph of DTensor ops down to one rank's plain ATen ops and collectives."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from meshtrace._torch.compiler import detect_fake_mode
from meshtrace._torch.dispatch import pytree
from meshtrace._torch.exports import AttrKind, assign_attr, get_attr
from meshtrace.errors import UsageError
from meshtrace.opaque.dynamic_sizes import planning_without_guards

#: Set in ``graph_module.meta`` of a program that holds one rank's slices and group names.
LOWERED = "meshtrace_lowered"


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def placeholders(program: ExportedProgram) -> list[tuple[InputSpec, fx.Node]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def state_of(program: ExportedProgram, name: str) -> Any:
    return program.state_dict[name] if name in program.state_dict else program.constants[name]


def user_outputs(program: ExportedProgram, outputs: Sequence[object]) -> list[object]:
    specs = zip(program.graph_signature.output_specs, outputs, strict=True)
    return [output for spec, output in specs if spec.kind is OutputKind.USER_OUTPUT]


def takes_or_gives_dtensors(program: ExportedProgram) -> bool:
    inputs = [node for spec, node in placeholders(program) if spec.kind is InputKind.USER_INPUT]
    ends = (*inputs, *program.graph.output_node().all_input_nodes)
    return any(isinstance(node.meta.get("val"), DTensor) for node in ends)


def _local_shard(value: Any) -> Any:
    return value._local_tensor.detach() if isinstance(value, DTensor) else value


def _local_graph(program: ExportedProgram, values: Sequence[Any]) -> fx.GraphModule:
    """Trace on the program's own fake inputs, so that its symbolic sizes stay symbolic."""
    traced = [index for index, value in enumerate(values) if torch.is_tensor(value)]

    def run(*shards: torch.Tensor) -> list[object]:
        inputs = list(values)
        for index, shard in zip(traced, shards, strict=True):
            example = values[index]
            if not isinstance(example, DTensor):
                inputs[index] = shard
            elif all(isinstance(size, int) for size in example.shape):
                inputs[index] = DTensor(shard, example._spec, requires_grad=False)
            else:  # The graph can only know a dynamic size from the shard.
                inputs[index] = DTensor.from_local(shard, example.device_mesh, example.placements)
            # A DTensorBase subclass keeps its class, since its dispatch may change what ops do.
            if hasattr(example, "_like"):
                inputs[index] = example._like(inputs[index])
        outputs = user_outputs(program, fx.Interpreter(program.graph_module).run(*inputs))
        return [out.to_local() if isinstance(out, DTensor) else out for out in outputs]

    shards = [_local_shard(values[index]) for index in traced]
    fake_mode = detect_fake_mode(shards)
    assert fake_mode is not None, "an exported program's inputs are fake tensors"
    with fake_mode, torch.no_grad(), planning_without_guards(), preserve_node_meta():
        graph = make_fx(run)(*shards)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


class _LocalModule(nn.Module):
    """Calls a flat graph with the state names and the signature of its program."""

    def __init__(self, program: ExportedProgram, graph: fx.GraphModule) -> None:
        super().__init__()
        self.local_graph, self._out_spec = graph, program.call_spec.out_spec
        self._names = [spec.target for spec, _ in placeholders(program) if spec.target]
        for spec, _ in placeholders(program):
            if not spec.target:
                continue
            if spec.kind is InputKind.PARAMETER:
                shard = nn.Parameter(
                    _local_shard(state_of(program, spec.target)), requires_grad=False
                )
                assign_attr(shard, self, spec.target, AttrKind.PARAMETER)
            else:
                shard = _local_shard(state_of(program, spec.target))
                assign_attr(shard, self, spec.target, AttrKind.BUFFER, bool(spec.persistent))

    def forward(self, *args: object, **kwargs: object) -> object:
        state = [get_attr(self, name) for name in self._names]
        inputs = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
        with preserve_node_meta():  # The interpreter hands each node's annotations on.
            outputs = fx.Interpreter(self.local_graph).run(*state, *inputs)
        return pytree.tree_unflatten(outputs, self._out_spec)


def size_range(size: torch.SymInt) -> tuple[int, int | None]:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    upper = int(bounds.upper) if math.isfinite(float(bounds.upper)) else None
    return max(int(bounds.lower), 0), upper


def lower(program: ExportedProgram) -> ExportedProgram:
    """Return this rank's program in plain ATen ops and collectives, with no DTensor left.

    Its state is this rank's shards, and DTensor inputs and outputs become their local shards.
    """
    if not any(isinstance(n.meta.get("val"), DTensor) for n in all_nodes(program.graph_module)):
        return program
    values = [node.meta["val"] for _, node in placeholders(program)]
    for value in values:
        if isinstance(value, DTensor) and any(
            placement.is_shard(dim) and not isinstance(size, int)
            for placement in value.placements
            for dim, size in enumerate(value.shape)
        ):
            raise UsageError(
                "cannot lower an input that is sharded along a dynamic size: a shard does not tell "
                "the whole size. Pass the local tensor, and call DTensor.from_local in forward."
            )
    module = _LocalModule(program, _local_graph(program, values))
    args, kwargs = pytree.tree_map(_local_shard, program.example_inputs)
    examples = pytree.tree_leaves((args, kwargs))
    dynamic = ShapesCollection()
    for example, value in zip(examples, values[len(values) - len(examples) :], strict=True):
        sizes = enumerate(_local_shard(value).shape if torch.is_tensor(value) else ())
        ranges = {dim: size_range(size) for dim, size in sizes if not isinstance(size, int)}
        if ranges := {dim: r for dim, r in ranges.items() if r[0] != r[1]}:
            dynamic[example] = {
                dim: Dim.AUTO(min=low, max=high) for dim, (low, high) in ranges.items()
            }
    shapes = dynamic if len(dynamic) else None
    lowered = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)  # type: ignore[arg-type]
    lowered.graph_module.meta[LOWERED] = True
    return lowered
