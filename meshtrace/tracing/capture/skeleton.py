"""A graph cut down to its communication.

On fake tensors the arithmetic tells us nothing that the nodes' ``meta["val"]`` does not, and it
takes most of the time of a deep model. So each value that is needed becomes an empty tensor.
"""

from typing import Any

import torch
from torch import fx

from meshtrace.tracing.capture.comm_ops import role_of
from meshtrace.tracing.capture.hidden_calls import node_may_communicate

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def blank(shape: tuple[int, ...], stride: tuple[int, ...], offset: int, dtype: Any) -> torch.Tensor:
    if not offset:
        return torch.empty_strided(shape, stride, dtype=dtype)
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride, strict=True))
    return torch.empty(offset + span, dtype=dtype).as_strided(shape, stride, offset)


def _is_static(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value._has_symbolic_sizes_strides
    if isinstance(value, list | tuple):
        return all(map(_is_static, value))
    return not isinstance(value, _SYMBOLIC)


def _must_run(node: fx.Node) -> bool:
    if node.op != "call_function":
        return True
    mutates = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return mutates or role_of(node.target) == "wait" or node_may_communicate(node)


def skeleton(graph: fx.Graph) -> fx.Graph:
    """The graph itself if a size in it is symbolic: only running it gives the sizes."""
    if not all(_is_static(node.meta.get("val")) for node in graph.nodes):
        return graph
    run: set[fx.Node] = set()
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
        from_collective = any(
            isinstance(i.meta.get("val"), list | tuple) and _must_run(i)
            for i in node.all_input_nodes
        )
        if _must_run(node) or (node in needed and (from_collective or not is_tensor)):
            run.add(node)
            needed.update(node.all_input_nodes)

    cut = fx.Graph(graph.owning_module)
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node in run:
            copies[node] = cut.node_copy(node, copies.__getitem__)
            copies[node].name = node.name
        elif node in needed:
            value = node.meta["val"]
            layout = (tuple(value.shape), value.stride(), value.storage_offset(), value.dtype)
            copies[node] = cut.call_function(blank, layout)
            copies[node].meta["val"] = value
    return cut
