"""A graph cut down to its communication.

On blank tensors the arithmetic tells us nothing that the nodes' ``meta["val"]`` does not, and it
takes most of the time of a deep model. So each value that is needed becomes an empty tensor.
"""

from collections.abc import Callable

import torch
from torch import fx

from meshtrace._torch.comm_ops import role_of
from meshtrace._torch.dispatch import OpOverload

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_static(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value._has_symbolic_sizes_strides
    if isinstance(value, list | tuple):
        return all(map(_is_static, value))
    return not isinstance(value, _SYMBOLIC)


def _has_effects(node: fx.Node) -> bool:
    if node.op != "call_function":
        return True
    mutates = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
    return mutates or role_of(node.target) == "wait"


def skeleton(
    graph: fx.Graph,
    may_communicate: Callable[[fx.Node], bool],
    blank: Callable[..., torch.Tensor],
) -> fx.Graph:
    """Return the cut graph. One with a symbolic size stays whole, since only a run gives that."""
    if not all(_is_static(node.meta.get("val")) for node in graph.nodes):
        return graph
    kept = {node for node in graph.nodes if _has_effects(node) or may_communicate(node)}
    run: set[fx.Node] = set()
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        value = node.meta.get("val")
        is_blank = isinstance(value, torch.Tensor) and value.is_floating_point()
        from_collective = any(
            isinstance(i.meta.get("val"), list | tuple) and i in kept for i in node.all_input_nodes
        )
        if node in kept or (node in needed and (from_collective or not is_blank)):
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
            layout = (tuple(value.shape), value.stride(), value.dtype, value.device)
            copies[node] = cut.call_function(blank, (*layout, value.storage_offset()))
            copies[node].name, copies[node].meta["val"] = node.name, value
    return cut
