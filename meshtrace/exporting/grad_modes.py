"""Keeping ``no_grad`` in a graph. Export drops it where it lies inside an autocast block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from meshtrace._torch import patches
from meshtrace._torch.exports import (
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    SET_GRAD_ENABLED,
    replace_autocast_with_hop_pass,
)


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


def keeping_grad_modes() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def replace_set_grad(module: fx.GraphModule, *args: Any) -> object:
            _lift_out_of_autocast(module.graph)
            # Blocks go first, and stay whole: one that ends forgets the weights that it has cast.
            return original(*replace_autocast_with_hop_pass(module, *args))

        return replace_set_grad

    return patches.EXPORT_GRAD_MODES.applied(wrap)
