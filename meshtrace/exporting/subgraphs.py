"""Moves a backward, which was traced at the end of a graph, into a graph of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from meshtrace._torch.dispatch import OpOverload


class Region(NamedTuple):
    """The nodes of one backward."""

    #: The op that is to call it. Its first two arguments are still to be filled in.
    call: fx.Node
    #: The nodes that stand for the gradients. Each has the tensor of that shape as its argument.
    gradients: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    results: Sequence[fx.Node | None]


class TooLate(Exception):
    """A backward reads a tensor that the forward computes only after the op that calls it."""


def _same_tensor(node: fx.Node) -> fx.Node | None:
    """Return the argument that an op returns: one that it changes in place, or has no need to."""
    if not isinstance(node.target, OpOverload) or not node.all_input_nodes:
        return None
    returns, given = node.target._schema.returns, node.kwargs.get("out", node.all_input_nodes[0])
    assert isinstance(given, fx.Node)
    if len(returns) == 1 and returns[0].alias_info and returns[0].alias_info.is_write:
        return given
    is_idle = node.target._opname in ("to", "type_as", "contiguous")
    old: Any = given.meta.get("val")
    new: Any = node.meta.get("val")
    return given if is_idle and (old.dtype, old.device) == (new.dtype, new.device) else None


def cut_out(module: fx.GraphModule, regions: Sequence[Region], tail: Sequence[fx.Node]) -> None:
    """Give each region's op its graph, and erase ``tail``, which has the nodes of all regions.

    The caller must recompile the module.
    """
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    for number, region in enumerate(regions):
        body, saved = _graph_of(region, order)
        module.add_submodule(name := f"backward_{number}", fx.GraphModule(module, body))
        with module.graph.inserting_before(region.call):
            saved = [module.graph.node_copy(n) if n.op == "get_attr" else n for n in saved]
            (held := module.graph.get_attr(name)).meta.update(_origin_of(region.call))
            region.call.args = (held, saved, *region.call.args[2:])
    for node in reversed(tail):
        module.graph.erase_node(node)


def _origin_of(node: fx.Node) -> dict[str, object]:
    return {"nn_module_stack": node.meta.get("nn_module_stack", {})}


def _graph_of(region: Region, order: Mapping[fx.Node, int]) -> tuple[fx.Graph, list[fx.Node]]:
    """Return a region as a graph, and the outer nodes that it takes after the gradients."""
    graph, saved = fx.Graph(), list[fx.Node]()
    copies: dict[fx.Node, fx.Node] = {}
    inputs: list[fx.Node] = []

    def add_input(node: fx.Node, name: str) -> fx.Node:
        with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before():
            inputs.append(graph.placeholder(name))
        inputs[-1].meta["val"] = node.meta.get("val")
        return inputs[-1]

    def copy_of(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        is_graph = node.op == "get_attr" and "val" not in node.meta
        if not is_graph and (node.op == "get_attr" or order[node] < order[region.call]):
            saved.append(node)
            copies[node] = add_input(node, f"saved_{len(saved) - 1}")
        elif same := _same_tensor(node):
            copies[node] = copy_of(same)
        elif node.target is torch.ops.aten.empty_like.default and "is_gradient" in node.meta:
            copies[node] = copy_of(node.all_input_nodes[0])  # Only its sizes can be meant.
        elif is_graph or isinstance(
            node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool
        ):
            copies[node] = graph.node_copy(node, copy_of)
        else:
            raise TooLate(region.call.args[2])
        return copies[node]

    for index, node in enumerate(region.gradients):
        copies[node] = add_input(node, f"gradient_{index}")
    for node in (each for each in region.nodes if each.op != "get_attr"):
        copies[node] = graph.node_copy(node, copy_of)
        copies[node].meta.update(_origin_of(region.call))
        copies[node].meta.setdefault("val", None)
    graph.output(tuple(each and copy_of(each) for each in region.results))
    return graph, saved
