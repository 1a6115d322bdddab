"""What ``verify`` compares, and the result of a comparison. This loads no torch."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshtrace.tracing.processes.packing import Packed
from meshtrace.verifying.samples import Seen, adds_up, is_split_by_rows

#: A master gradient is that of a copy of a weight, which an optimizer updates in its place.
#: Scratch is any other tensor that the step holds or is given.
QuantityKind = Literal["output", "gradient", "master gradient", "weight", "buffer", "scratch"]


class Quantity(NamedTuple):
    """Something that a step computes."""

    kind: QuantityKind
    #: The path within the outputs, or the name of the input or parameter.
    name: str
    #: For a gradient that an optimizer took, and for a job's state: at which step, from 1.
    step: int = 0


@dataclass(frozen=True)
class Tolerance:
    """None leaves a bound to the program, and then to the dtype."""

    rtol: float | None = None
    atol: float | None = None

    def or_else(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(
            other.rtol if self.rtol is None else self.rtol,
            other.atol if self.atol is None else self.atol,
        )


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
    #: The norm of the error as a share of the reference's, and the factor if it is a multiple.
    error: float | None = None
    factor: float | None = None


class Unpaired(NamedTuple):
    """A weight that has no equal on the other side when training starts."""

    name: str
    #: Its shape on the ranks and in the reference. None where there is no weight of that name.
    shapes: tuple[tuple[int, ...] | None, tuple[int, ...] | None]


class Gap(NamedTuple):
    """A tensor that could not be judged."""

    why: Literal["scratch", "no namesake", "pieces", "own buffer", "freed"]
    name: str
    #: For scratch, a rank and how it differs. For pieces, how many values of how many.
    detail: tuple[int, Difference | int] | None = None


@dataclass(frozen=True)
class Measured:
    """What the recorder reports of one rank."""

    #: A ``Record``, which only a process with torch can unpack.
    record: Packed[object]
    #: Samples of what it was given. Only an eager run has any.
    seen: Seen


@dataclass(frozen=True, kw_only=True)
class Comparison:
    unpaired: Sequence[Unpaired] = ()
    #: As in a ``Record``.
    out_of_reach: Sequence[tuple[int, ...]] = ()
    gaps: Sequence[Gap] = ()
    #: False for a job whose optimizers never took a gradient.
    has_gradients: bool = True
    #: The first step in which anything is wrong, and what is wrong on which ranks.
    step: int = 0
    wrong: Mapping[Quantity, Mapping[int, Difference]] = field(default_factory=dict)
    #: Those that are equal on both sides only because both are NaN, or all infinite.
    not_finite: tuple[Quantity, ...] = ()
    #: Whether a backward from other output gradients would tell more.
    has_backward: bool = False
    #: As in a ``Record``.
    batch_norm: str | None = None
    source: str | None = None

    def without(self, excused: Collection[Quantity]) -> "Comparison":
        wrong = {quantity: each for quantity, each in self.wrong.items() if quantity not in excused}
        return dataclasses.replace(self, wrong=wrong)

    def verdict_on(self, quantity: Quantity) -> Literal["right", "wrong"]:
        return "wrong" if quantity in self.wrong else "right"

    def may_be_noise(self, tolerance: Tolerance) -> bool:
        differences = (each for by_rank in self.wrong.values() for each in by_rank.values())
        return tolerance.atol is None and any(each.index is not None for each in differences)


def own_to_each_rank(ours: Seen, theirs: Seen) -> list[Quantity]:
    """Return what rightly differs if each rank has its own rows of the batch."""
    shared = [slot for slot in ours if slot in theirs]
    batch = [s for s in shared if s.kind == "input" and is_split_by_rows(ours[s], theirs[s])]
    outputs = [s for s in shared if batch and s.kind == "output" and adds_up(ours[s], theirs[s])]
    return [
        *(Quantity("output", str(slot.label)) for slot in outputs),
        *(Quantity(kind, str(slot.label)) for slot in batch for kind in ("gradient", "weight")),
    ]
