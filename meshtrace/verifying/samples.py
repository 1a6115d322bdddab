"""Whether the ranks and the reference were given the same numbers, however these were shared out.

A sample is a few sums over a tensor. Sums add up over ranks and over microbatches, and do not
depend on the order of the elements. This loads no torch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple


class SampleKey(NamedTuple):
    """Where numbers go in, in terms that hold on both sides."""

    step: int
    kind: Literal["weights", "input", "data", "dropout", "draws", "rate", "output", "gathered"]
    #: The name of a weight or an input. For data, the function in which it meets the weights.
    #: For features that were gathered without a backward, the line; they need no samples.
    label: Hashable


class Sample(NamedTuple):
    shape: tuple[int, ...]
    numel: int
    #: The sums of a few functions of the elements. The first two are the elements, and their sizes.
    sums: tuple[float, ...]
    #: By which share of their size those may differ for rounding alone.
    slack: float
    digest: int | None
    is_plain: bool
    source: str | None
    #: For data that meets only activations: hashes of the random and loaded numbers behind it.
    origins: frozenset[int] | None = None


Seen = Mapping[SampleKey, Sequence[Sample]]


def pooled(sides: Iterable[Seen]) -> dict[SampleKey, list[Sample]]:
    slots: dict[SampleKey, list[Sample]] = defaultdict(list)
    for seen in sides:
        for slot, samples in seen.items():
            slots[slot] += samples
    return dict(slots)


def hold_the_same(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    """Return whether two sides have the same numbers.

    Ranks may each have a part, or each a copy. So copies are left out, or else all count.
    """
    return _means_agree(ours, theirs) or _means_agree(
        distinct_samples(ours), distinct_samples(theirs)
    )


def are_made_of_the_same(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    """Return whether both sides have computed their labels or masks from the same numbers."""
    if any(each.origins is None for each in (*ours, *theirs)):
        return False
    a, b = ({origin for each in side for origin in each.origins or ()} for side in (ours, theirs))
    return a == b


def is_split_by_rows(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    """Whether each rank has some rows of the reference's tensor, as a plain tensor."""
    whole = theirs[0].shape
    return all(
        each.is_plain and each.shape[:1] < whole[:1] and each.shape[1:] == whole[1:]
        for each in ours
    )


def adds_up(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    """Whether the ranks' outputs are the reference's rows, or numbers with its mean or its sum."""
    whole = theirs[0]
    if whole.numel > 1:
        return is_split_by_rows(ours, theirs) and hold_the_same(ours, theirs)
    parts = [each.sums[0] for each in distinct_samples(ours)]
    totals = (sum(each.sums[0] for each in ours) / len(ours), sum(parts))
    limit = 100 * whole.slack * max(whole.sums[1], *map(abs, parts))
    return all(each.is_plain and each.numel == 1 for each in ours) and any(
        abs(total - whole.sums[0]) <= limit for total in totals
    )


def distinct_samples(samples: Sequence[Sample]) -> list[Sample]:
    return list({each.digest: each for each in samples}.values())


def numbers_in(samples: Sequence[Sample]) -> int:
    return sum(each.numel for each in samples)


def _means_agree(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    a, b = (
        [
            sum(column) / (numbers_in(side) or 1)
            for column in zip(*(s.sums for s in side), strict=True)
        ]
        for side in (ours, theirs)
    )
    slack = max(each.slack for each in (*ours, *theirs))
    return all(abs(x - y) <= slack * max(abs(x), a[1]) for x, y in zip(a, b, strict=True))
