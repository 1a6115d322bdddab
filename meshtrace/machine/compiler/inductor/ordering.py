"""Putting a graph's nodes in the order in which Inductor's scheduler runs its calls and waits."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import fx

from meshtrace._torch.comm_ops import communicates
from meshtrace._torch.dispatch import OpOverload, storage_of, tree_leaves, written_tensors


def reorder(graph: fx.Graph, scheduled: Sequence[fx.Node]) -> None:
    """Put a graph's nodes in the scheduler's order.

    Each scheduled node comes as soon as all that it needs has. The rest keep their order.
    """
    kept = set(scheduled)
    for node in reversed(graph.nodes):
        if communicates(node.target) and node not in kept and not node.users:
            graph.erase_node(node)  # The scheduler has found it dead.
    needs, places = _needs(graph), {node: place for place, node in enumerate(graph.nodes)}
    *body, output = graph.nodes
    done: set[fx.Node] = set()
    for goal in (*graph.find_nodes(op="placeholder"), *scheduled, *body):
        found, stack = [], [goal]
        while stack:
            if (node := stack.pop()) not in done:
                done.add(node)
                found.append(node)
                stack += needs[node]
        for node in sorted(found, key=places.__getitem__):
            output.prepend(node)


def _needs(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """Return the nodes that must come first: its inputs, the last writer of what it reads, and
    readers of what it overwrites.
    """
    needs: dict[fx.Node, list[fx.Node]] = {}
    writers: dict[Hashable, fx.Node] = {}
    readers: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        written = (
            written_tensors(node.target, args, kwargs)
            if isinstance(node.target, OpOverload)
            else []
        )
        read = set(_storages((args, kwargs)))
        needs[node] = [*node.all_input_nodes, *(writers[each] for each in read if each in writers)]
        for storage in read:
            readers[storage].append(node)
        for storage in _storages(written):
            needs[node] += readers.pop(storage, ())
            writers[storage] = node
    return needs


def _storages(values: object) -> Iterator[Hashable]:
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            yield storage_of(value)
