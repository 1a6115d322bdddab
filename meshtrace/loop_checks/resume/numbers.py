"""State that may pass through Python's numbers, as with ``item()`` and ``fill_``, and lose its tag.

Whether such state was loaded shows only in how it was made: as in a new job, or in another way.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch

from meshtrace._torch.dispatch import hidden_from_modes, local_part
from meshtrace._torch.storages import is_blank
from meshtrace.capture.provenance.contents import Contents
from meshtrace.ir.lineage import Form, needed_for
from meshtrace.loop_checks.resume.facts import Label
from meshtrace.loop_checks.resume.stamps import Stamps
from meshtrace.machine.tensors.origins import Origin

#: The stand-in for a float. It is exact in bfloat16, and unlike 1 it is no weight's first value.
_NO_ROUND_NUMBER = 1 - 2**-7
K = TypeVar("K")


class Reads:
    def __init__(self, stamps: Stamps) -> None:
        self._stamps = stamps
        #: The loaded tensors that Python has read, and the states that it has read one by one.
        self.tags: set[int] = set()
        self.states: set[Label] = set()
        self.has_started = False

    def __call__(
        self, values: torch.Tensor, tensors: Sequence[torch.Tensor], origin: Origin | None
    ) -> torch.Tensor:
        for stems in map(self._stamps.of, tensors if origin else ()):
            self.tags |= set() if self.has_started else stems.tags
            self.states.update(label for label, _ in stems.states if len(stems.states) == 1)
        if not (values.is_floating_point() and values.numel() == 1 and is_blank(tensors[0])):
            return values
        with hidden_from_modes():
            return torch.full_like(values, _NO_ROUND_NUMBER)


def recipes(tensors: Mapping[K, torch.Tensor], contents: Contents) -> dict[K, int]:
    """Return for each tensor a hash of the ops and numbers that made it, whatever the seeds."""
    roots = {key: contents.value(local_part(tensor)) for key, tensor in tensors.items()}
    made: dict[int, int] = {}
    for number, node in needed_for(roots.values(), contents.nodes).items():
        numbers = 0 if node.form is Form.DRAWN else node.numbers
        made[number] = hash(
            (node.form, node.op, numbers, node.indices, *map(made.get, node.operands))
        )
    return {key: made[number] for key, number in roots.items()}
