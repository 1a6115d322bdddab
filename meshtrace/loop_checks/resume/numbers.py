"""State that may pass through Python's numbers, as with ``item()`` and ``fill_``, and lose its tag.

Whether such state was loaded shows only in how it was made: as a new job makes some value, or not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch.nn import Parameter

from meshtrace._torch.dispatch import hidden_from_modes, local_part
from meshtrace._torch.storages import is_blank
from meshtrace.capture.provenance.contents import Contents
from meshtrace.ir.lineage import UNCERTAIN, Form
from meshtrace.loop_checks.resume.facts import Label
from meshtrace.loop_checks.resume.stamps import Stamps
from meshtrace.machine.tensors.origins import Origin

#: It is exact in bfloat16, and unlike the usual stand-in it is no weight's first value.
_ODD_STAND_IN = 1 + 2**-7
K = TypeVar("K")


class Reads:
    def __init__(self, stamps: Stamps, has_started: Callable[[], bool]) -> None:
        self._stamps, self._has_started = stamps, has_started
        #: The loaded tensors and the states that Python has read whole, and not only a norm of.
        self.tags: set[int] = set()
        self.states: set[Label] = set()

    def __call__(
        self, values: torch.Tensor, tensors: Sequence[torch.Tensor], origin: Origin | None
    ) -> torch.Tensor:
        if origin is None or len(tensors) != 1:
            return values
        stems, sizes, count = self._stamps.of(tensors[0]), self._stamps.sizes, values.numel()
        tags = [each for each in stems.tags if sizes[each] <= count and not self._has_started()]
        states = [each for each, _ in stems.states if sizes[each] <= count]
        states = states if len(stems.states) == 1 else []
        self.tags.update(tags)
        self.states.update(states)
        # In the set-up, a script may compare a loaded weight with the number that it has saved.
        is_state = states or tags or (isinstance(tensors[0], Parameter) and not self._has_started())
        if not (is_state and count == 1 and values.is_floating_point() and is_blank(tensors[0])):
            return values
        with hidden_from_modes():
            return torch.full_like(values, _ODD_STAND_IN)


def recipes(
    tensors: Mapping[K, torch.Tensor], contents: Contents
) -> tuple[dict[K, int], frozenset[int]]:
    """Return for each tensor a hash of the ops and numbers that made it, whatever the seeds.

    Also return those of all known values so far, such as a weight's before it was set anew.
    """
    roots = {key: contents.value(local_part(tensor)) for key, tensor in tensors.items()}
    made, nodes = dict[int, int](), dict(contents.nodes)
    for number, node in nodes.items():
        numbers = 0 if node.form is Form.DRAWN else node.numbers
        operands = map(made.get, node.operands)
        # safetensors reads a file into an empty tensor, just like the one that a layer starts with.
        line = None if node.operands else node.source
        made[number] = hash((node.form, node.op, numbers, node.indices, line, *operands))
    known = frozenset(made[number] for number, node in nodes.items() if not node.traits & UNCERTAIN)
    return {key: made[number] for key, number in roots.items()}, known
