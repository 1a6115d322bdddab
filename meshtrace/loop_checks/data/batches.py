"""What a rank reports of its batches. This loads no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: A hash of each tensor of a batch, or None for one that tells nothing.
Parts = Sequence[int | None]


class Part(NamedTuple):
    """One tensor of a batch."""

    #: In the rank's lineage.
    node: int
    #: A hash of its values, if it has true ones.
    digest: int | None


class Fetch(NamedTuple):
    """One batch, as a DataLoader has fetched it."""

    #: A hash of the samples' indices, which a stream has none of, and their number.
    samples: int | None
    size: int
    #: How many batches of its epoch came before it.
    place: int
    #: For a stream, a hash of its first sample comes before those of the tensors.
    parts: Parts
    #: Whether its data set has a table of all samples, by which two such are told apart.
    has_a_table: bool = False
    #: A hash of what its data set held when the epoch began.
    contents: int | None = None
    #: Whether it is from a stream whose code asks for its rank.
    knows_its_rank: bool = False
    #: Only for a resume: whether its epoch's order is free of the default generators, whether one
    #: of them has chosen these very indices, and whether a worker has fetched it.
    is_by_rule: bool = False
    is_drawn: bool = False
    has_workers: bool = False


#: The last fetch of each loader before a step. Keys are equal if the data sets look alike.
Fetched = Mapping[int, Fetch]
#: One loader's fetches on two ranks, or in two runs, step by step.
Pairs = Sequence[tuple[Fetch, Fetch]]


def have_an_equal_part(steps: Iterable[tuple[Parts, Parts]]) -> bool:
    """Return whether some tensor changes from step to step, and is the same on both sides."""
    parts = zip(*(zip(a, b, strict=False) for a, b in steps), strict=False)
    return any(
        len(set(each)) > 1 and all(a == b and a is not None for a, b in each) for each in parts
    )


def have_the_same_samples(own: Pairs) -> bool:
    """Return whether two runs or epochs fetch the same samples from one data set."""
    if own[0][0].samples is None:
        return have_an_equal_part((a.parts, b.parts) for a, b in own)
    return all(a.samples == b.samples for a, b in own)


def by_loader(steps: Sequence[tuple[Fetched, Fetched]]) -> dict[int, Pairs]:
    """Return the pairs of fetches of each loader that both sides use in all these steps.

    That leaves out an evaluation's loader.
    """
    sides = [side for step in steps for side in step]
    keys = set(sides[0]).intersection(*sides) if sides else ()
    return {key: [(a[key], b[key]) for a, b in steps] for key in keys}


class Shuffle(NamedTuple):
    """An order of the data that has come twice in a row, and the step at which it first came."""

    source: str | None
    first: int
    is_a_samplers: bool
    is_in_a_persistent_worker: bool
    #: Whether its batches were kept and given again, with no second shuffle.
    is_cached: bool = False
    #: Whether each step makes it anew, and takes only its first batch.
    is_in_every_step: bool = False


@dataclass(frozen=True)
class Batches:
    #: Those of the traced steps.
    steps: Sequence[Sequence[Part]]
    #: For those steps: what was fetched, if the model is given as many samples.
    fetched: Sequence[Fetched]
    #: A hash of each tensor that has gone from the host to the GPU until their end.
    moved: frozenset[int]
    #: The line that calls the model.
    source: str | None
    repeated: Shuffle | None
    #: Whether stand-ins have chosen the samples, so that there are no steps to compare.
    is_made_up: bool
    #: If a loader's workers give the same batches: the line that fetches them, and their number.
    duplicated: tuple[str | None, int] | None
