"""What a rank reports of its batches. This loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Part(NamedTuple):
    """One tensor of a batch."""

    #: In the rank's lineage.
    node: int
    #: A hash of its values, if it has true ones.
    digest: int | None


class Shuffle(NamedTuple):
    """An order of the data that has come twice in a row, and the step at which it first came."""

    source: str | None
    first: int
    is_a_samplers: bool
    #: Whether its batches were kept and given again, with no second shuffle.
    is_cached: bool = False


@dataclass(frozen=True)
class Batches:
    #: Those of the traced steps.
    steps: Sequence[Sequence[Part]]
    #: The line that calls the model.
    source: str | None
    repeated: Shuffle | None
