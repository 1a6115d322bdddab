"""Moves a backward, which was traced at the end of a graph, into a graph of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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


def written_by(node: fx.Node) -> fx.Node | None:
    """Return the node that an in-place op changes and returns."""
    returns = node.target._schema.returns if isinstance(node.target, OpOverload) else ()
    is_in_place = len(returns) == 1 and returns[0].alias_info and returns[0].alias_info.is_write
    written = node.kwargs.get("out", node.args[0]) if is_in_place else None
    return written if isinstance(written, fx.Node) else None


def before_writes(node: fx.Node) -> fx.Node:
    while (written := written_by(node)) is not None:
        node = written
    return node


def cut_out(module: fx.GraphModule, regions: Sequence[Region], tail: Sequence[fx.Node]) -> None:
    """Give each region's op its graph, and erase ``tail``, which has the nodes of all regions."""
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    for number, region in enumerate(regions):
        body, saved = _graph_of(region, order)
        module.add_submodule(name := f"backward_{number}", fx.GraphModule(module, body))
        with module.graph.inserting_before(region.call):
            saved = [module.graph.node_copy(n) if n.op == "get_attr" else n for n in saved]
            (held := module.graph.get_attr(name)).meta.update(_origin_of(region.call))
            region.call.args = (held, saved, *region.call.args[2:])
    erased = set(tail)
    for node in reversed(tail):
        if written := written_by(node):  # The module may return a tensor that a backward changes.
            node.replace_all_uses_with(written, lambda user: user not in erased)
        module.graph.erase_node(node)
    module.recompile()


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
        elif written := written_by(node):
            copies[node] = copy_of(written)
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
