"""Adding to a reference how far its values move in a run with other rounding."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from meshtrace.worker.verifying.compare import Expected, as_tensor
from meshtrace.worker.verifying.tasks import Quantity

#: A value that other rounding moves by more than so many epsilons of the step's largest number has
#: crossed a tie or a threshold. That is no noise, and excuses nothing.
_MOST_NOISE = 1e4


def with_movement(
    reference: Mapping[Quantity, Expected],
    shaken: Mapping[Quantity, Expected],
    inputs: Iterable[torch.Tensor],
    epsilon: float,
) -> dict[Quantity, Expected]:
    numbers = map(as_tensor, (*inputs, *(each.value for each in reference.values())))
    sizes = (
        each.abs().nan_to_num(0, 0, 0) for each in numbers if each is not None and each.numel()
    )
    most = _MOST_NOISE * epsilon * max((float(each.max()) for each in sizes), default=0)
    measured = dict(reference)
    for quantity, expected in reference.items():
        usual, other = (
            as_tensor(expected.value),
            as_tensor(getattr(shaken.get(quantity), "value", None)),
        )
        if usual is None or other is None or usual.shape != other.shape:
            continue
        moved = (usual - other).abs().nan_to_num(0, 0, 0)
        # Adam turns a gradient that is noise into an update of full size.
        moved = moved if quantity.kind == "weight" else moved * (moved <= most)
        moved = moved if expected.moved is None else torch.maximum(moved, expected.moved)
        is_coarse = epsilon > torch.finfo(torch.float32).eps
        measured[quantity] = replace(expected, moved=moved, is_coarse=is_coarse)
    return measured
