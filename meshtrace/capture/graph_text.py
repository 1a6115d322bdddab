"""A graph as text that changes only when the graph does.

Values are numbered in order, groups are told by their axes, symbols are renamed, and nodes that
torch adds or drops freely between versions (clones, detaches, aliases) are left out.
"""

import json
import re

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshtrace._torch.c10d import resolve_process_group
from meshtrace._torch.comm_ops import role_of
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.dtensor import DTensorSpec
from meshtrace._torch.exports import get_attr
from meshtrace._torch.groups import Groups
from meshtrace.capture.symbols import Symbols
from meshtrace.ir.collective import SHORT_DTYPES
from meshtrace.ir.words import format_name, one_line
from meshtrace.opaque.reprs import fx_repr

_aten = torch.ops.aten
_TRANSPARENT = (_aten.clone.default, _aten.detach.default, _aten.alias.default)
_RENAMED = {"aten._unsafe_view.default": "aten.view.default"}
_DTENSOR_CALL = re.compile(r"\b(?:prim[ _])?(from_local|redistribute|to_local)")


def graph_text(module: fx.GraphModule, groups: Groups) -> str:
    return "\n".join(_Printer(groups).graph(module, ""))


def _quoted(text: str) -> str:
    return json.dumps(text).replace("#", r"\u0023")


class _Printer:
    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.symbols = Symbols()
        self.names: dict[fx.Node, str] = {}
        self.count = 0

    def graph(self, module: fx.GraphModule, indent: str) -> list[str]:
        lines = []
        for node in module.graph.nodes:
            if node.op == "output":
                lines.append(f"{indent}return {self.argument(node.args[0])}")
            elif node.target in _TRANSPARENT and not node.kwargs:
                self.names[node] = self.argument(node.args[0])
            else:
                self.names[node] = f"v{self.count}"
                self.count += 1
                lines += self.statement(module, node, indent)
        return lines

    def statement(self, module: fx.GraphModule, node: fx.Node, indent: str) -> list[str]:
        value = node.meta.get("val", node.meta.get("example_value"))
        head = f"{indent}{self.names[node]}"
        if node.op == "get_attr":
            held = get_attr(module, str(node.target))
            if isinstance(held, fx.GraphModule):
                return [f"{head} = subgraph", *self.graph(held, indent + "  "), f"{indent}end"]
            return [f"{head}: {self.type_of(held)} = constant"]
        if value is not None:
            head += f": {self.type_of(value)}"
        if node.op == "placeholder":
            source = getattr(getattr(node, "_dynamo_source", None), "name", None)
            return [f"{head} = input" + (f"  # {one_line(source)}" if source else "")]
        return [f"{head} = {self.target(node)}({', '.join(self.arguments(node))})"]

    def target(self, node: fx.Node) -> str:
        target = node.target
        if isinstance(target, OpOverload):
            return _RENAMED.get(str(target), str(target)).removesuffix(".default")
        name = target if isinstance(target, str) else getattr(target, "__name__", "call")
        if dtensor_call := _DTENSOR_CALL.search(name):
            return dtensor_call[1]
        return f"{'.' if node.op == 'call_method' else ''}{format_name(name)}"

    def arguments(self, node: fx.Node) -> list[str]:
        op = node.target
        names = (
            [a.name for a in op._schema.arguments]
            if isinstance(op, OpOverload) and role_of(op)
            else []
        )

        def text(name: str | None, value: object) -> str:
            if name == "group_name" and isinstance(value, str):
                value = resolve_process_group(value)
            return self.argument(value)

        positional = zip([*names, *[None] * len(node.args)], node.args, strict=False)
        return [
            *(text(name, value) for name, value in positional),
            *(f"{name}={text(name, value)}" for name, value in node.kwargs.items()),
        ]

    def argument(self, value: object) -> str:
        if isinstance(value, fx.Node):
            return self.names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.argument, value))}]"
        if isinstance(value, dict):
            pairs = (f"{self.argument(key)}: {self.argument(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, slice):
            return f"slice{self.argument((value.start, value.stop, value.step))}"
        if isinstance(value, torch.device):
            return repr(torch.device(value.type))  # Each rank has a GPU of its own.
        if isinstance(value, str):
            return _quoted(value)
        if isinstance(value, dist.ProcessGroup | DeviceMesh | torch.SymInt | torch.Tensor):
            return self.type_of(value)
        if isinstance(value, DTensorSpec):
            source = re.sub(r"torch\.distributed\.tensor[\w.]*\.", "", fx_repr(value)[0])
            source = source.replace("Partial('", "Partial(reduce_op='")
            return one_line(re.sub(r"mask_buffer=\w+\(\d+\), ", "", source)).replace("#", r"\u0023")
        if callable(value):
            return format_name(getattr(value, "__name__", type(value).__name__))
        return one_line(re.sub(r" at 0x[0-9a-f]+", "", repr(value))).replace("#", r"\u0023")

    def type_of(self, value: object) -> str:
        value = getattr(value, "real_obj", value)
        if isinstance(value, torch.Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            sizes = ",".join(map(self.symbols.text, value.shape))
            text = f"{SHORT_DTYPES.get(dtype, dtype)}[{sizes}]"
            if isinstance(value, DTensor):
                placed = zip(_axes(value.device_mesh), value.placements, strict=True)
                text += f"{{{', '.join(f'{axis}: {_placement(p)}' for axis, p in placed)}}}"
            return text
        if isinstance(value, DeviceMesh):
            sizes = ", ".join(f"{a}={n}" for a, n in zip(_axes(value), value.shape, strict=True))
            return f"DeviceMesh({sizes})"
        if isinstance(value, dist.ProcessGroup):
            return f"group({self.groups.span(value)})"
        if isinstance(value, torch.SymInt):
            return f"int({self.symbols.text(value)})"
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self.type_of, value))})"
        return format_name(type(value).__name__)


def _axes(mesh: DeviceMesh) -> list[str]:
    return [format_name(str(axis)) for axis in mesh.mesh_dim_names or range(mesh.ndim)]


def _placement(placement: Placement) -> str:
    return "MaskPartial" if "MaskPartial" in type(placement).__name__ else str(placement)
