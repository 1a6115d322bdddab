"""The values that are tried in place of one that Python reads."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy
import torch

#: A series moves on with each read, and so also turns round a comparison with an earlier value,
#: such as the best loss so far. The last two are for the first read alone, as of the first expert.
Named = Literal[
    "the opposite",
    "0",
    "1",
    "smaller numbers",
    "larger numbers",
    "NaN",
    "infinite",
    "one empty",
    "one fewer",
]
NOT_FINITE: tuple[Named, ...] = ("NaN", "infinite")
#: A number picks one of the ``candidates``.
Other = Named | int
CANDIDATES, _NEGATIVE = 4096, 512
_MAX_MOVES, _MAX_FOLLOWED = 16, 16
_WEEK = 7 * 24 * 3600
#: Each second of an hour, and then the rest of a day.
_SECONDS = [*range(3600), *range(3600, 3600 + 175 * (CANDIDATES - 3600), 175)]


class Value(ABC):
    """What a read gives the rank, and what else it could have given."""

    actual: Any
    others: Sequence[Named]
    #: For a single truth value: which it is.
    truth: bool | None = None

    @abstractmethod
    def other(self, other: Other, reads_before: int) -> Any: ...

    def candidates(self) -> Sequence[Any]:
        """Return ``CANDIDATES`` values that Python could get, or none if they are not followed."""
        return ()

    def place_of(self, other: Other) -> int | None:
        """Return the candidate that is nearest to a value that was tried."""
        ends: dict[Other, int] = {"smaller numbers": 0, "larger numbers": CANDIDATES - 1}
        return other if isinstance(other, int) else ends.get(other)

    def in_python(self, value: Any) -> Any:
        return value

    def kept(self) -> "Value":
        """Return what the rank needs of it once it has ended. That holds no tensor's memory."""
        return self

    @abstractmethod
    def supposing(self, other: Other) -> str:
        """Return the other value in words."""

    def remedy(self, other: Other) -> str | None:
        """Return what to do if ranks part here, unless that is to reduce the value."""
        return None


class TensorValue(Value):
    def __init__(self, values: torch.Tensor, *, is_choice: bool) -> None:
        self.actual, self._is_choice = values, is_choice
        self.is_float = values.dtype.is_floating_point or values.dtype.is_complex
        self.is_count = values.numel() == 1 and not (self.is_float or values.dtype is torch.bool)
        if values.dtype is torch.bool:
            self.truth = bool(values) if values.numel() == 1 else None
            others: list[Named] = ["the opposite", "0"] if values.numel() > 1 else ["the opposite"]
        elif self.is_float:
            others = ["0", "smaller numbers", "larger numbers", *NOT_FINITE]
        else:
            others = ["0" if values.bool().any() else "1", "larger numbers"]
        if is_choice and not self.is_float:
            others += ["one empty", "one fewer"] if values.numel() > 1 else ["one empty"]
        self.others = others

    def other(self, other: Other, reads_before: int) -> torch.Tensor:
        values = self.actual
        # A 16-bit float could not hold the series.
        dtype = torch.promote_types(values.dtype, torch.float32) if self.is_float else values.dtype
        if isinstance(other, int):
            return torch.full_like(
                values, _numbers(are_whole=not self.is_float)[other], dtype=dtype
            )
        if other in ("one empty", "one fewer"):
            return values if reads_before else _unbalanced(values, is_fewer=other == "one fewer")
        if other == "the opposite":
            return ~values
        if not self.is_float:
            is_larger = other == "larger numbers"
            return (
                values * 2 + 100 + reads_before
                if is_larger
                else torch.full_like(values, int(other))
            )
        factor = 1e9 * 8.0 ** min(reads_before, _MAX_MOVES)
        numbers = {
            "0": 0.0,
            "smaller numbers": 1 / factor,
            "larger numbers": factor,
            "infinite": math.inf,
        }
        return torch.full_like(values, numbers.get(other, math.nan), dtype=dtype)

    def candidates(self) -> Sequence[Any]:
        values = self.actual
        is_number = not (values.dtype is torch.bool or values.is_complex() or self._is_choice)
        if not is_number or values.dim() > 1 or values.numel() > _MAX_FOLLOWED:
            return ()
        numbers = _numbers(are_whole=not self.is_float)
        return numbers if values.numel() == 1 else [[n] * values.numel() for n in numbers]

    def place_of(self, other: Other) -> int | None:
        if self.is_float:
            return _NEGATIVE if other in ("0", "smaller numbers") else super().place_of(other)
        return other if isinstance(other, int) else {"0": 0, "1": 1}.get(other, 102)

    def kept(self) -> Value:
        light = copy.copy(self)
        light.actual = None
        return light

    def in_python(self, value: torch.Tensor) -> Any:
        return value.item() if value.numel() == 1 else [each.item() for each in value]

    def supposing(self, other: Other) -> str:
        if isinstance(other, int):
            return f"the value is {_numbers(are_whole=not self.is_float)[other]:g}"
        return {
            "the opposite": "that test has the opposite result",
            "smaller numbers": "the value is much smaller",
            "larger numbers": "the value is much larger",
            "one empty": "one option is never chosen",
            "one fewer": "one option is never chosen",
        }.get(other, f"the value is {other}")

    def remedy(self, other: Other) -> str | None:
        if other not in ("one empty", "one fewer"):
            return None
        return "Run each expert even on no tokens, or give DDP find_unused_parameters=True."


def _unbalanced(values: torch.Tensor, *, is_fewer: bool) -> torch.Tensor:
    """Return what is read of a choice in which the first option is never taken.

    A mask is of one option's tokens, or of the options that have any. Integers are the counts of
    the options, or each token's option. ``is_fewer`` takes both for the second kind.
    """
    flat = values.flatten().clone()
    if is_fewer and values.dtype is torch.bool:
        flat[flat.nonzero()[:1]] = False
    elif is_fewer:
        flat[flat == flat.min()] = flat.max()
    elif values.dtype is torch.bool or values.numel() == 1:
        flat = (
            ~flat if values.dtype is torch.bool and values.numel() == 1 else torch.zeros_like(flat)
        )
    else:
        flat[1] += flat[0]
        flat[0] = 0
    return flat.reshape(values.shape)


@cache
def _numbers(*, are_whole: bool) -> list[Any]:
    """Return rising numbers that lie close enough to hit any range that a person would type."""
    if are_whole:
        large = numpy.geomspace(3073, 2**31 - 1, 1024).astype(int)
        return [*range(3072), *large.tolist()]
    round_ones = numpy.arange(1, 257) / 8
    above = [*round_ones, *numpy.geomspace(1e-8, 1e8, CANDIDATES - 256 - _NEGATIVE)]
    return sorted(float(f"{n:.4g}") for n in (*above, *-numpy.geomspace(1e-4, 1e4, _NEGATIVE)))


class ClockValue(Value):
    others = ("smaller numbers", "larger numbers")

    def __init__(self, actual: Any, shifted: Callable[[float], Any]) -> None:
        """``shifted`` gives the time so many seconds later."""
        self.actual, self._shifted = actual, shifted

    def other(self, other: Other, reads_before: int) -> Any:
        if isinstance(other, int):
            return self._shifted(_SECONDS[other])
        weeks = min(1 + reads_before, _MAX_MOVES * 16)
        return self._shifted(_WEEK * weeks * (1 if other == "larger numbers" else -1))

    def candidates(self) -> Sequence[Any]:
        return list(map(self._shifted, _SECONDS))

    def supposing(self, other: Other) -> str:
        if isinstance(other, int):
            return "the clock shows another time"
        return f"the clock is {'later' if other == 'larger numbers' else 'earlier'}"

    def remedy(self, other: Other) -> str:
        return "Let one rank decide, and broadcast its answer. Or go by the step's number."


class DrawnValue(Value):
    others = ("smaller numbers", "larger numbers")

    def __init__(self, actual: Any, samples: Callable[[], Sequence[Any]]) -> None:
        """``samples`` gives ``CANDIDATES`` more draws in rising order."""
        self.actual, self._samples = actual, cache(samples)

    def other(self, other: Other, reads_before: int) -> Any:
        return self._samples()[other if isinstance(other, int) else -(other == "larger numbers")]

    def candidates(self) -> Sequence[Any]:
        return self._samples()

    def supposing(self, other: Other) -> str:
        return "another number is drawn"

    def remedy(self, other: Other) -> str:
        return "Draw it from a generator that has the same seed on all ranks, or broadcast it."
