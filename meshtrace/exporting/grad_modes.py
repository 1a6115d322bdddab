"""Keeping ``no_grad`` in a graph. Export drops it where it lies inside an autocast block."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import fx

from meshtrace._torch import patches
from meshtrace._torch.exports import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD_ENABLED


def _lift_out_of_autocast(graph: fx.Graph) -> None:
    """Each open block is closed before a change of the grad mode, and opened again after it."""
    opened: list[fx.Node] = []
    for node in list(graph.nodes):
        if node.target is ENTER_AUTOCAST:
            opened.append(node)
        elif node.target is EXIT_AUTOCAST:
            node.args = (opened.pop(),)
        elif node.target is SET_GRAD_ENABLED and opened:
            with graph.inserting_before(node):
                for block in reversed(opened):
                    graph.call_function(EXIT_AUTOCAST, (block,)).meta.update(block.meta)
            with graph.inserting_before(node.next):
                opened = [graph.node_copy(block) for block in opened]


def keeping_grad_modes() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def replace_set_grad(module: fx.GraphModule, *args: object) -> object:
            _lift_out_of_autocast(module.graph)
            return original(module, *args)

        return replace_set_grad

    return patches.EXPORT_GRAD_MODES.applied(wrap)
