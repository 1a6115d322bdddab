"""Whether one rank's exported graph is right for all ranks.

DTensor ops are. What is not: code that asked for its rank, and sizes read from an uneven shard.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from meshtrace.errors import UsageError
from meshtrace.opaque.lowering import all_nodes
from meshtrace.tracing.capture.comm_ops import bind
from meshtrace.tracing.capture.uneven import uneven_dims
from meshtrace.tracing.exporting.entry import RANK_READ
from meshtrace.tracing.user_code import last_user_line, printed_frames


def uneven_shards(program: ExportedProgram) -> Iterator[tuple[fx.Node, list[int]]]:
    """Plain tensors that are a shard of an unevenly split DTensor, with the uneven dimensions."""
    for node in all_nodes(program.graph_module):
        if str(node.target) == "meshtrace.to_local.default":
            shard, whole = node, node.args[0].meta["val"]
        elif str(node.target) == "meshtrace.from_local.default":
            shard, whole = node.args[0], node.meta["val"]
        else:
            continue
        if dims := list(uneven_dims(whole._spec)):
            yield shard, dims


def require_portable(program: ExportedProgram) -> None:
    if source := program.graph_module.meta.get(RANK_READ):
        raise UsageError(
            f"cannot save one file for all ranks: {source} asks for its rank, and the answer is "
            "baked into the graph. Keep what differs by rank in a sharded DTensor buffer."
        )
    sizes = {
        size
        for shard, dims in uneven_shards(program)
        for dim in dims
        if isinstance(size := shard.meta["val"].shape[dim], int)
    }
    for node in all_nodes(program.graph_module) if sizes else ():
        for number in _numbers(node):
            if any(number % size == 0 if size else number == 0 for size in sizes):
                where = last_user_line(printed_frames(node.meta.get("stack_trace") or ""))
                raise UsageError(
                    f"cannot save one file for all ranks: {node.target} ({where or 'no line'}) has "
                    f"the constant {number}, which may be the size of this rank's uneven shard. "
                    "Write that size as -1, or work on the DTensor instead of its local tensor."
                )


def _numbers(node: fx.Node) -> Iterator[int]:
    """The sizes and whole-number operands that are baked into an op on plain tensors."""
    op: Any = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace == "meshtrace":
        return
    if isinstance(node.meta.get("val"), DTensor) or "_assert" in op.__name__:
        return
    bound = bind(op, node.args, node.kwargs)
    # Only the schema's text tells a size (SymInt) from a dimension's number (int).
    sized = re.findall(r"(?:SymInt|Scalar|Tensor)\S* (\w+)", str(op._schema).partition("->")[0])
    for formal in op._schema.arguments:
        given = bound.get(formal.name) != formal.default_value
        if given and formal.name in sized:
            for value in tree_leaves(bound[formal.name]):
                if type(value) in (int, float) and 0 <= value < 1 << 62 and value == int(value):
                    yield int(value)
