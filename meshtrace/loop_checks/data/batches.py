"""What a rank reports of its batches. This loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Part(NamedTuple):
    """One tensor of a batch."""

    #: In the rank's lineage.
    node: int
    #: A hash of its values, if it has true ones.
    digest: int | None


class Fetch(NamedTuple):
    """One batch, as a DataLoader has fetched it."""

    #: A hash of the samples' indices, and their number.
    samples: int
    size: int
    #: Whether its sampler is of a kind whose order follows from the epoch alone.
    is_by_rule: bool
    #: Whether its data set has a table of all samples, by which two such are told apart.
    has_a_table: bool
    #: A hash of each tensor.
    parts: Sequence[int | None]


#: The last fetch of each loader before a step. Keys are equal if the data sets look alike.
Fetched = Mapping[int, Fetch]


def by_loader(steps: Sequence[tuple[Fetched, Fetched]]) -> list[list[tuple[Fetch, Fetch]]]:
    """Return the pairs of fetches of each loader that both sides use in all these steps.

    That leaves out an evaluation's loader.
    """
    sides = [side for step in steps for side in step]
    keys = set(sides[0]).intersection(*sides) if sides else ()
    return [[(a[key], b[key]) for a, b in steps] for key in keys]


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
    #: For those steps: what was fetched, if the model is given as many samples.
    fetched: Sequence[Fetched]
    #: The line that calls the model.
    source: str | None
    repeated: Shuffle | None
