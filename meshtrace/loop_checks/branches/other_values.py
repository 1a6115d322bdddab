"""The values that are tried in place of a stand-in."""

import math
from collections.abc import Sequence
from typing import Literal

import torch

#: A series moves on with each read, and so also turns round a
#: comparison with an earlier value, such as the best loss so far.
Other = Literal["the opposite", "0", "1", "smaller numbers", "larger numbers", "NaN"]
_MAX_MOVES = 16


def others_for(values: torch.Tensor) -> Sequence[Other]:
    if values.dtype is torch.bool:
        return ["the opposite", "0"] if values.numel() > 1 else ["the opposite"]
    if values.dtype.is_floating_point or values.dtype.is_complex:
        return ["0", "smaller numbers", "larger numbers", "NaN"]
    return ["0" if values.bool().any() else "1", "larger numbers"]


def other_values(values: torch.Tensor, other: Other, reads_before: int) -> torch.Tensor:
    if other == "the opposite":
        return ~values
    if not (values.dtype.is_floating_point or values.dtype.is_complex):
        larger = other == "larger numbers"
        return values * 2 + 100 + reads_before if larger else torch.full_like(values, int(other))
    # A 16-bit float could not hold the series.
    factor = 1e9 * 8.0 ** min(reads_before, _MAX_MOVES)
    number = {"0": 0.0, "smaller numbers": 1 / factor, "larger numbers": factor}.get(
        other, math.nan
    )
    return torch.full_like(values, number, dtype=torch.promote_types(values.dtype, torch.float32))
