"""Keeping ``no_grad`` in a graph. Export drops it where it lies inside an autocast block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import fx

from meshtrace._torch import patches
from meshtrace._torch.exports import (
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    SET_GRAD_ENABLED,
    get_attr,
    replace_autocast_with_hop_pass,
)

Pass = Callable[[fx.GraphModule, Any], tuple[Any, Any]]


def _lift_out_of_autocast(graph: fx.Graph) -> None:
    """Close the blocks that were opened under ``no_grad`` around each change of the grad mode.

    Inside a block, export takes gradients to be on at the start.
    """
    opened: list[fx.Node] = []
    has_gradients = must_lift = True
    for node in list(graph.nodes):
        if node.target is ENTER_AUTOCAST:
            must_lift = must_lift if opened else not has_gradients
            opened.append(node)
        elif node.target is EXIT_AUTOCAST:
            node.args = (opened.pop(),)
        elif node.target is SET_GRAD_ENABLED:
            has_gradients = bool(node.args[0])
            if not (opened and must_lift):
                continue
            with graph.inserting_before(node):
                for block in reversed(opened):
                    graph.call_function(EXIT_AUTOCAST, (block,)).meta.update(block.meta)
            with graph.inserting_before(node.next):
                opened = [graph.node_copy(block) for block in opened]


def _inner_graph(name: str) -> None:
    """Stands for a ``get_attr``, which would keep torch from wrapping the block that it is in."""


def _wrapped(replace_set_grad: Pass, module: fx.GraphModule, signature: Any) -> tuple[Any, Any]:
    inner = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(held := get_attr(module, node.target), fx.GraphModule):
            inner[node.target] = _wrapped(replace_set_grad, held, None)[0]
            _replace(node, "call_function", _inner_graph, node.target)
    _lift_out_of_autocast(module.graph)
    # Blocks go first, and stay whole: one that ends forgets the weights that it has cast.
    module, signature = replace_set_grad(*replace_autocast_with_hop_pass(module, signature))
    for part in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        for node in part.graph.find_nodes(op="call_function", target=_inner_graph):
            setattr(part, name := str(node.args[0]), inner[name])
            _replace(node, "get_attr", name)
        part.recompile()
    return module, signature


def _replace(node: fx.Node, op: str, target: Any, *args: Any) -> None:
    with node.graph.inserting_before(node):
        new = node.graph.create_node(op, target, args)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
    new.name = node.name


def keeping_grad_modes() -> AbstractContextManager[None]:
    return patches.EXPORT_GRAD_MODES.applied(lambda original: partial(_wrapped, original))
