"""Finds the variable that keeps autograd graphs alive, as a running sum of losses does."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from meshtrace._torch.dispatch import holds_tensors
from meshtrace.capture.variables import variables

#: A graph is measured up to this size, and sought in so many items, so deep in containers.
_MAX_NODES, _MAX_ITEMS, _DEPTH = 20_000, 64, 2


class KeptGraphs:
    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        #: The variable whose graph has grown most between two looks.
        self.keeper: str | None = None

    def look(self) -> None:
        before = self._sizes
        self._sizes = {name: size for name, value, _ in variables() if (size := _size(value))}
        gains = {name: self._sizes[name] - before[name] for name in self._sizes.keys() & before}
        grown = [name for name, gain in gains.items() if gain > 0]
        self.keeper = max(sorted(grown), key=gains.__getitem__, default=self.keeper)


def _size(value: Any) -> int:
    """Return how many nodes of its graphs still hold tensors. A backward lets go of those."""
    seen = {each.grad_fn for each in _tensors_in(value, _DEPTH)} - {None}
    waiting: list[Any] = list(seen)
    while waiting and len(seen) < _MAX_NODES:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= new
        waiting += new
    return sum(map(holds_tensors, seen))


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if issubclass(type(value), torch.Tensor):
        yield value
    elif depth and type(value) in (list, tuple, dict):
        for each in itertools.islice(value.values() if type(value) is dict else value, _MAX_ITEMS):
            yield from _tensors_in(each, depth - 1)
