"""Where data comes from, and whether it is the model's input or only meets its activations.

Labels, masks and indices may rightly be laid out by rank, as those of a contrastive loss are. If
both sides make them from the same numbers, or from none, they are part of the computation.
"""

import random

import numpy
import torch

from meshtrace._torch.dispatch import (
    OpOverload,
    disable_current_modes,
    fake_mode_is_on,
    is_random,
    local_part,
    without_torch_functions,
)
from meshtrace.capture.provenance.contents import Contents, digest
from meshtrace.ir.lineage import Form

#: Gathered features are concatenated, cast or sliced before they meet the loss.
_OPS_AFTER_A_GATHER = 4


def python_draws() -> int | None:
    """Return a hash of the state of ``random`` and NumPy, or None if neither has drawn a number.

    A Mersenne Twister that was only seeded stands at the end of its 624 words.
    """
    _, words, place, *_ = numpy.random.get_state()
    states = (random.getstate()[1], (*words.tolist(), place))  # type: ignore[attr-defined]
    used = tuple(state for state in states if state[-1] != 624)
    return hash(used) if used else None


class Origins:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        #: A hash of what each draw gave. Its node knows the generator's state, and not the shape.
        self._drawn: dict[int, int | None] = {}
        #: The nodes of tensors such as ``torch.tensor(range(4, 8))``.
        self._counting: set[int] = set()
        #: The nodes that this step's input has gone into, as far as the graph has been read.
        self._activations: set[int] = set()
        self._read = 0

    def note(self, op: OpOverload, result: object) -> None:
        """Look at an op's result, before a later op can overwrite it."""
        is_new = is_random(op) or op._opname == "lift_fresh"
        if not is_new or not isinstance(result, torch.Tensor) or fake_mode_is_on():
            return
        if result.is_meta or result.layout is not torch.strided or result.is_nested:
            return
        with without_torch_functions(), disable_current_modes():
            if is_random(op):
                self._drawn[self._contents.value(result)] = digest(result.detach().contiguous())
            elif _counts_up(result):
                self._counting.add(self._contents.value(result))

    def of(self, tensor: torch.Tensor) -> frozenset[int] | None:
        """Return hashes of all that was drawn or loaded to make a tensor, or None if not known."""
        stack, visited = [self._contents.value(local_part(tensor))], set[int]()
        found: set[int | None] = set()
        while stack:
            if (number := stack.pop()) in visited or number in self._counting:
                continue
            visited.add(number)
            node = self._contents.nodes[number]
            stack += node.operands
            if node.form is Form.LOADED:
                found.add(node.numbers)
            elif node.form in (Form.DRAWN, Form.UNKNOWN):
                found.add(self._drawn.get(number))
        return None if None in found else frozenset(filter(None, found))

    def mark_activations(self, nodes: range) -> None:
        self._activations.update(nodes)

    def is_activation(self, tensor: torch.Tensor) -> bool:
        own, nodes = self._contents.value(local_part(tensor)), self._contents.nodes
        for number in range(self._read, end := len(nodes)):
            if not self._activations.isdisjoint(nodes[number].operands):
                self._activations.add(number)
        self._read = end
        return own in self._activations

    def gather_of(self, tensor: torch.Tensor) -> str | None:
        """Return the line of the all_gather of activations that has just made a tensor, if any."""
        numbers, nodes = [self._contents.value(local_part(tensor))], self._contents.nodes
        for _ in range(_OPS_AFTER_A_GATHER if self.is_activation(tensor) else 0):
            for node in (nodes[number] for number in numbers):
                if node.delivery and node.delivery.kind == "all_gather":
                    return node.source
            numbers = [operand for number in numbers for operand in nodes[number].operands]
        return None

    def end_step(self) -> None:
        """Forget the activations, or else the updated weights would count among them."""
        self._activations.clear()
        self._read = len(self._contents.nodes)


def _counts_up(tensor: torch.Tensor) -> bool:
    if tensor.dtype is not torch.int64 or tensor.dim() != 1 or len(tensor) < 2:
        return False
    return bool(tensor[-1] - tensor[0] == len(tensor) - 1 and (tensor.diff() == 1).all())
