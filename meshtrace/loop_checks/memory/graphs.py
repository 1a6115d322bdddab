"""Finds the variable that keeps autograd graphs alive, as a running sum of losses does."""

from collections.abc import Iterable
from typing import Any

import torch

from meshtrace.capture.variables import variables

#: A graph is measured up to this size.
_MAX_NODES = 100_000


class KeptGraphs:
    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        #: The variable whose graph has grown most between two looks.
        self.keeper: str | None = None

    def look(self) -> None:
        if self.keeper is None:
            before = self._sizes
            self._sizes = {name: size for name, value, _ in variables() if (size := _size(value))}
            gains = {name: self._sizes[name] - before[name] for name in self._sizes.keys() & before}
            grown = [name for name, gain in gains.items() if gain > 0]
            self.keeper = max(sorted(grown), key=gains.__getitem__, default=None)


def _size(value: Any) -> int:
    is_a_list = type(value) is list and value and issubclass(type(value[0]), torch.Tensor)
    tensors: Iterable[Any] = value if is_a_list else [value]
    seen = {each.grad_fn for each in tensors if issubclass(type(each), torch.Tensor)} - {None}
    waiting = list(seen)
    while waiting and len(seen) < _MAX_NODES:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= new
        waiting += new
    return len(seen)
