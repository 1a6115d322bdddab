"""The tasks of ``verify``, and what a rank reports of a comparison. This loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshtrace.ir.lineage import Lineage
from meshtrace.worker.packing import Packed
from meshtrace.worker.tasks import Backend, RankTrace, RealJobRank, Seat, Task
from meshtrace.worker.verifying.samples import Seen

#: A master gradient is that of a copy of a weight, which an optimizer updates in its place.
Kind = Literal["output", "gradient", "master gradient", "weight", "buffer"]


class Quantity(NamedTuple):
    """Something that a step computes."""

    kind: Kind
    #: The path within the outputs, or the name of the input or parameter.
    name: str
    #: For a gradient that an optimizer took, and for a job's state: at which step, from 1.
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
    #: The norm of the error as a share of the reference's, and the factor if it is a multiple.
    error: float | None = None
    factor: float | None = None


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
    lineage: Lineage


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


@dataclass(frozen=True)
class SampleRank(Task[Seen]):
    """Run a program eagerly, to learn what it is given and what it returns."""

    name: str
    is_reference: bool
    seat: Seat


@dataclass(frozen=True)
class Measured:
    """What one real rank of a job computed."""

    trace: RankTrace
    #: A ``Record``.
    numbers: Packed[object]
    #: Only an eager run has any.
    seen: Seen


@dataclass(frozen=True)
class MeasureJobRank(Task[Measured]):
    backend: Backend
    #: With one, the job runs with other rounding.
    rounding_seed: int | None
    rank: RealJobRank


class Unpaired(NamedTuple):
    """A weight that has no equal on the other side when training starts."""

    name: str
    #: Its shape on the ranks and in the reference. None where there is no weight of that name.
    shapes: tuple[tuple[int, ...] | None, tuple[int, ...] | None]


@dataclass(frozen=True)
class JobComparison:
    unpaired: Sequence[Unpaired] = ()
    #: The first step in which anything is wrong, and what is.
    step: int = 0
    wrong: Mapping[Quantity, Mapping[int, Difference]] = field(default_factory=dict)
    not_finite: tuple[Quantity, ...] = ()
    #: A module that takes statistics over its own rank's batch.
    batch_norm: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class CompareJobs(Task[JobComparison]):
    """Each side is the ``numbers`` of its ranks."""

    ranks: Sequence[Packed[object]]
    reference: Sequence[Packed[object]]
    #: Further runs of the reference, with other rounding.
    shaken: Sequence[Sequence[Packed[object]]]
    tolerance: Tolerance
