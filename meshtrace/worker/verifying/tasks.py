"""The tasks of ``verify``, and what a rank reports of a comparison. This loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshtrace.worker.packing import Packed
from meshtrace.worker.tasks import Backend, Seat, Task

#: A master gradient is that of a copy of a weight, which an optimizer updates in its place.
Kind = Literal["output", "gradient", "master gradient", "weight", "buffer"]


class Quantity(NamedTuple):
    """Something that a step computes."""

    kind: Kind
    #: The path within the outputs, or the name of the input or parameter.
    name: str
    #: For a gradient that an optimizer took: at which of its steps, from 1.
    step: int = 0


Reference = Packed[Mapping[Quantity, object]]


@dataclass(frozen=True)
class Tolerance:
    """None leaves a bound to the program, and then to the dtype."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Difference:
    #: A value, or what kind of thing it is; None if there is nothing.
    got: str | None
    expected: str | None
    #: Where in the whole tensor this rank is first wrong; None if no element is to blame.
    index: tuple[int, ...] | None = None
    #: With an index: how many of this rank's elements are wrong, of how many, by which tolerance.
    wrong: int = 0
    total: int = 0
    tolerance: Tolerance = Tolerance()
    may_be_rounding: bool = False


@dataclass(frozen=True)
class Comparison:
    torch: str
    #: The reference's tensors that this rank has a counterpart of.
    compared: list[Quantity]
    #: The rest of them. A pipeline stage rightly lacks some.
    absent: list[Quantity]
    #: Those that are equal on both sides only because both are NaN, or all infinite.
    not_finite: list[Quantity]
    #: Whether a backward from other output gradients would tell more.
    has_backward: bool
    differences: dict[Quantity, Difference]


@dataclass(frozen=True)
class RunReference(Task[Reference]):
    name: str
    #: Whether the backward starts from random gradients instead of ones.
    random_gradients: bool
    seat: Seat
    #: Given an earlier result, the step runs with other rounding, and adds how far values moved.
    earlier: Reference | None = None
    rounding_seed: int = 0


@dataclass(frozen=True)
class CompareRank(Task[Comparison]):
    name: str
    random_gradients: bool
    backend: Backend
    reference: Reference
    tolerance: Tolerance
    seat: Seat
