"""Adding to a reference how far rounding alone can move its values."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from meshtrace.verifying.compare import Expected, as_tensor, limits_of
from meshtrace.verifying.quantities import Quantity, Tolerance

#: A value that other rounding moves by more than so many epsilons of the step's largest number has
#: crossed a tie or a threshold. That is no noise, and excuses nothing.
_MOST_NOISE = 1e4


def largest_number(values: Iterable[object]) -> float:
    """Return the size of the largest finite float in any of the values."""
    tensors = (each for each in map(as_tensor, values) if each is not None and each.numel())
    return max((float(each.abs().nan_to_num(0, 0, 0).max()) for each in tensors), default=0.0)


def with_movement(
    reference: Mapping[Quantity, Expected],
    shaken: Mapping[Quantity, Expected],
    inputs: Iterable[torch.Tensor],
    epsilon: float,
) -> dict[Quantity, Expected]:
    numbers = (*inputs, *(each.value for each in reference.values()))
    most = _MOST_NOISE * epsilon * largest_number(numbers)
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


def with_drift(
    reference: Mapping[Quantity, Expected], given: Tolerance
) -> dict[Quantity, Expected]:
    """Allow each weight the error that earlier steps explain.

    ``reference`` has each gradient before its weight.

    Adam divides a gradient by its size, so an update is as uncertain as the gradient is in relation
    to itself.
    """
    drifted, doubts = _with_noise_norms(reference), dict[tuple[str, int], torch.Tensor]()
    for quantity, expected in drifted.items():
        values, before = as_tensor(expected.value), as_tensor(expected.before)
        if values is None or not values.numel():
            continue
        if quantity.kind == "gradient":
            doubt = limits_of(expected, values, given)[0] / values.abs()
            doubts[quantity.name, quantity.step] = doubt.nan_to_num().clamp(max=2) * (values != 0)
        elif before is not None:
            steps = range(1, quantity.step + 1)
            mean = sum(doubts.get((quantity.name, step), 0) for step in steps) / len(steps)
            drifted[quantity] = replace(expected, drift=mean * (values - before).abs().max())
    return drifted


def _with_noise_norms(reference: Mapping[Quantity, Expected]) -> dict[Quantity, Expected]:
    """Add to each value the norm of its noise.

    In a large model some input of a ReLU changes its sign, and another one in each run.

    So only the size of the noise carries over, and a tensor may be as noisy as most of its step.
    """
    sizes: dict[Quantity, tuple[float, float]] = {}
    shares: dict[tuple[str, int], list[float]] = defaultdict(list)
    for quantity, expected in reference.items():
        values, before = as_tensor(expected.value), as_tensor(expected.before)
        if values is not None and expected.moved is not None:
            signal = float((values if before is None else values - before).norm())
            sizes[quantity] = signal, (noise := float(expected.moved.norm()))
            if noise < signal:
                shares[quantity.kind, quantity.step].append(noise / signal)
    usual = {key: statistics.median(each) for key, each in shares.items()}
    return dict(reference) | {
        q: replace(reference[q], noise=max(noise, signal * usual.get((q.kind, q.step), 0)))
        for q, (signal, noise) in sizes.items()
    }
