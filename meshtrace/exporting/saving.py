"""``meshtrace.save``."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import GroupName
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from meshtrace._torch.c10d import default_store, resolve_process_group
from meshtrace._torch.comm_ops import bind, role_of
from meshtrace._torch.dispatch import (
    OpOverload,
    local_part,
    pytree,
    storage_of,
    unset_fake_temporarily,
)
from meshtrace._torch.exports import get_attr
from meshtrace._torch.frames import is_user_file, source_name
from meshtrace._torch.storages import has_data
from meshtrace._torch.version import format_version, torch_version
from meshtrace.errors import UsageError
from meshtrace.exporting import agreement, schema
from meshtrace.exporting.gradients import require_hooks_in_the_graph
from meshtrace.exporting.literals import encode, encode_op
from meshtrace.exporting.portability import require_built_alike, require_portable, uneven_shards
from meshtrace.exporting.saved_meshes import MeshTable
from meshtrace.exporting.size_checks import size_checks
from meshtrace.opaque.call_checks import training_of
from meshtrace.opaque.lowering import LOWERED, placeholders, size_range, state_of
from meshtrace.opaque.meshes import live_meshes

_COUNTS = "meshtrace_export_counts"


def save(
    exported: ExportedProgram, path: str | os.PathLike[str], mesh: DeviceMesh | None = None
) -> None:
    """Write one file for all ranks, with no weights in it. Any one rank can, a fake one too.

    Args:
        exported: What ``meshtrace.export`` returned.
        path: The file to write.
        mesh: The one that ``load`` is to be given. By default it is the oldest that the program's
            DTensors lie on, so only a program with none needs it.

    Raises:
        UsageError: If the graph is right for this rank only, or holds what cannot be saved.

    Example:
        >>> from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        >>> layer = parallelize_module(torch.nn.Linear(4, 6), mesh["tp"], ColwiseParallel())
        >>> meshtrace.save(meshtrace.export(layer, (torch.ones(1, 4),)), "layer.mtp")
    """
    if not isinstance(exported, ExportedProgram):
        raise UsageError(
            f"save takes the result of meshtrace.export, not a {type(exported).__name__}"
        )
    outputs = exported.graph_signature.output_specs
    if exported.graph_module.meta.get(LOWERED) or any(
        spec.kind is not OutputKind.USER_OUTPUT for spec in outputs
    ):
        raise UsageError("a lowered or decomposed program is one rank's; save what export returned")
    require_portable(exported)
    if training_of(exported):
        require_hooks_in_the_graph(exported)
    with unset_fake_temporarily():
        writer = _Writer(exported, mesh)
        program = writer.program()
        digest = agreement.digest_of(program, writer.constants)
        run, count = (
            agreement.run_id(),
            exported.graph_module.meta.get(_COUNTS, {}).get(digest.key, 0),
        )
        if not agreement.is_confirmed(digest, count, writer.places, writer.meshes.ranks):
            require_built_alike(exported, [i.name for i in program.inputs if i.kind == "constant"])
        schema.write_program(
            Path(path), replace(program, run=(run, count) if run else None), writer.constants
        )


def publish_digest(exported: ExportedProgram) -> None:
    """Let the other ranks compare their program with this one, if it can be saved at all."""
    if default_store() is None:
        return
    digests = []
    with unset_fake_temporarily():
        # Which mesh ``save`` will be given is not known yet.
        for root in (each for each in live_meshes() if each._get_root_mesh() is each):
            with suppress(UsageError):
                writer = _Writer(exported, root)
                digest = agreement.digest_of(writer.program(), writer.constants)
                digests.append((digest, writer.places))
    exported.graph_module.meta[_COUNTS] = agreement.publish(digests)


class _Writer:
    def __init__(self, exported: ExportedProgram, mesh: DeviceMesh | None) -> None:
        self.exported, self.meshes = exported, MeshTable(exported, mesh)
        self.graphs: list[schema.Graph] = []
        self.constants: dict[str, bytes] = {}
        self.uneven = dict(uneven_shards(exported))
        #: In words, each constant and then each step of each graph.
        self.places: list[str] = []

    def program(self) -> schema.Program:
        inputs = [
            self.input(*pair, index) for index, pair in enumerate(placeholders(self.exported))
        ]
        self.graph(size_checks(self.exported))
        self.graph(self.exported.graph_module)
        try:
            specs = [pytree.treespec_dumps(spec) for spec in self.exported.call_spec]
        except NotImplementedError as error:
            raise UsageError(
                f"cannot save the structure of the inputs or outputs: {error}"
            ) from None
        version = format_version(torch_version())
        return schema.Program(
            schema.PROGRAM_FORMAT,
            version,
            self.meshes.sizes,
            [dims for _, dims in self.meshes.meshes],
            inputs,
            self.graphs,
            specs[0],
            specs[1],
            training_of(self.exported),
            other_meshes=self.meshes.others,
            roots=[root for root, _ in self.meshes.meshes],
        )

    def input(self, spec: InputSpec, node: fx.Node, index: int) -> schema.Input:
        value = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT:
            if torch.is_tensor(value):
                return schema.Input("argument", node.name, tensor=self.tensor(node))
            baked = {"any": None} if isinstance(value, torch.SymInt) else self.encode(value)
            return schema.Input("argument", node.name, value=baked)
        assert spec.target is not None, "every input but the user's names a piece of state"
        held = state_of(self.exported, spec.target)
        if not torch.is_tensor(held):
            raise UsageError(f"cannot save the constant {spec.target}, a {type(held).__name__}")
        is_trained = held.requires_grad and training_of(self.exported) is not None
        # What no state dict holds goes in the file, unless it is a shard or has no values.
        if spec.target not in self.exported.state_dict or spec.persistent is False:
            whole = not isinstance(held, DTensor) or all(p.is_replicate() for p in held.placements)
            data = held._local_tensor if isinstance(held, DTensor) else held
            if whole and has_data(data) and not is_trained:
                self.require_no_alias(spec.target, data)
                flat = data.detach().cpu().contiguous().reshape(-1)
                self.constants[schema.constant_entry(index)] = (
                    flat.view(torch.uint8).numpy().tobytes()
                )
                self.places.append(f"the constant {spec.target}")
                return schema.Input("constant", spec.target, tensor=self.tensor(node))
        return schema.Input(
            "state",
            spec.target,
            spec.kind is InputKind.PARAMETER,
            self.tensor(node),
            requires_grad=is_trained,
        )

    def require_no_alias(self, name: str, constant: torch.Tensor) -> None:
        for other, value in self.exported.state_dict.items():
            if (
                other != name
                and constant.numel()
                and storage_of(local_part(value)) == storage_of(constant)
            ):
                raise UsageError(
                    f"cannot save {name}: it shares its memory with {other}, and a file would "
                    f"keep its present value. Read {other} from the module, in hooks too."
                )

    def tensor(self, node: fx.Node) -> schema.Tensor:
        value = node.meta["val"]
        shape: list[schema.Size] = [
            None
            if dim in self.uneven.get(node, ())
            else size
            if isinstance(size, int)
            else size_range(size)
            for dim, size in enumerate(value.shape)
        ]
        dtype = str(value.dtype).removeprefix("torch.")
        if not isinstance(value, DTensor):
            return schema.Tensor(dtype, shape)
        return schema.Tensor(
            dtype, shape, self.meshes.of_mesh(value.device_mesh), self.encode(value.placements)
        )

    def encode(self, value: object, numbers: dict[fx.Node, object] | None = None) -> Any:
        def encode_reference(item: object) -> object:
            item = getattr(item, "real_obj", item)
            if isinstance(item, fx.Node) and numbers is not None:
                return numbers[item]
            if isinstance(item, DeviceMesh):
                return {"mesh": self.meshes.of_mesh(item)}
            if isinstance(item, dist.ProcessGroup):
                return {"group": self.meshes.of_group(item)}
            raise UsageError(f"cannot save a graph with a constant of type {type(item).__name__}")

        return encode(value, encode_reference)

    def graph(self, module: fx.GraphModule) -> int:
        inputs = module.graph.find_nodes(op="placeholder")
        numbers: dict[fx.Node, object] = {node: {"node": i} for i, node in enumerate(inputs)}
        nodes: list[schema.Node] = []
        places = []
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = get_attr(module, node.target)
                is_graph = isinstance(held, fx.GraphModule)
                # A TreeSpec is passed only to flat_apply, which is refused with a clearer message.
                if not isinstance(held, pytree.TreeSpec):
                    numbers[node] = {"graph": self.graph(held)} if is_graph else self.encode(held)
            elif node.op == "call_function":
                numbers[node] = {"node": len(inputs) + len(nodes)}
                nodes.append(self.node(node, numbers))
                places.append(_place_of(node))
        output = self.encode(module.graph.output_node().args[0], numbers)
        self.places += [*places, "a result"]
        self.graphs.append(schema.Graph(len(inputs), nodes, output))
        return len(self.graphs) - 1

    def node(self, node: fx.Node, numbers: dict[fx.Node, object]) -> schema.Node:
        op, args = encode_op(node.target), list(node.args)
        kwargs: dict[str, object] = dict(node.kwargs)
        if isinstance(node.target, OpOverload) and role_of(node.target) is not None:
            bound = bind(node.target, args, kwargs)
            if isinstance(name := bound.get("group_name"), str):
                group = resolve_process_group(GroupName(name))
                formals = [formal.name for formal in node.target._schema.arguments]
                given = {**dict(zip(formals, args, strict=False)), **kwargs}
                args, kwargs = (
                    [],
                    {k: v for k, v in given.items() if v is not None} | {"group_name": group},
                )
        encoded = {name: self.encode(value, numbers) for name, value in kwargs.items()}
        for name, value in kwargs.items():
            # The file follows its mesh to whatever device that is on when it is loaded.
            if isinstance(value, torch.device) and value.type in (
                "meta",
                self.meshes.root.device_type,
            ):
                encoded[name] = {"device": "mesh"}
        return schema.Node(op, self.encode(args, numbers), encoded)


def _place_of(node: fx.Node) -> str:
    lines = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    own = [source_name(file, int(line)) for file, line in lines if is_user_file(file)]
    return f"an argument of {node.target}" + "".join(f" at {line}" for line in own[-1:])
