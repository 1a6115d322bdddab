"""Whether the ranks and the reference were given the same numbers, however these were shared out.

A sample is a few sums over a tensor. Sums add up over ranks and over microbatches, and do not
depend on the order of the elements. This loads no torch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshtrace.ir.finding import Problem


class Slot(NamedTuple):
    """Where numbers go in, in terms that hold on both sides."""

    step: int
    kind: Literal["weights", "input", "data", "dropout", "draws", "rate", "output"]
    #: The name of a weight or an input. For data, the function in which it meets the weights.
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


Seen = Mapping[Slot, Sequence[Sample]]


@dataclass(frozen=True, slots=True)
class OtherInputs(Problem):
    slot: Slot
    #: How many distinct numbers the ranks together, and the reference, had there.
    counts: tuple[int, int]
    source: str | None
    is_job: bool


def pooled(sides: Iterable[Seen]) -> dict[Slot, list[Sample]]:
    slots: dict[Slot, list[Sample]] = defaultdict(list)
    for seen in sides:
        for slot, samples in seen.items():
            slots[slot] += samples
    return dict(slots)


def other_inputs(ranks: Seen, reference: Seen, step: int, *, is_job: bool) -> OtherInputs | None:
    """The first thing, up to this step, that would keep even a right job from its reference."""
    for slot in sorted((slot for slot in {**reference, **ranks} if slot.step <= step), key=_order):
        if slot.kind == "output":
            continue
        ours, theirs = ranks.get(slot, ()), reference.get(slot, ())
        if slot.kind == "data" and not (ours and theirs):
            # Another script may hand the same data to other functions.
            ours, theirs = (_data_of(seen, slot.step) for seen in (ranks, reference))
            if any(each in ranks for each in reference if each[:2] == slot[:2]):
                continue
        if slot.kind == "draws":  # A factor that all ranks share may be the very fault.
            differs = len(_distinct(ours)) > len(_distinct(theirs)) > 0
        else:
            differs = bool(ours and theirs) and not hold_the_same(ours, theirs)
        if differs or slot.kind == "dropout":
            counts = (_count(_distinct(ours)), _count(_distinct(theirs)))
            return OtherInputs(slot, counts, (ours or theirs)[0].source, is_job)
    return None


def hold_the_same(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    """Ranks may each have a part, or each a copy. So copies are left out, or else all count."""
    return _means_agree(ours, theirs) or _means_agree(_distinct(ours), _distinct(theirs))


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
    parts = [each.sums[0] for each in _distinct(ours)]
    totals = (sum(each.sums[0] for each in ours) / len(ours), sum(parts))
    limit = 100 * whole.slack * max(whole.sums[1], *map(abs, parts))
    return all(each.is_plain and each.numel == 1 for each in ours) and any(
        abs(total - whole.sums[0]) <= limit for total in totals
    )


def _order(slot: Slot) -> tuple[int, bool, bool]:
    return slot.step, slot.kind == "rate", slot.kind in ("dropout", "draws")


def _data_of(seen: Seen, step: int) -> list[Sample]:
    return [each for slot in seen if slot[:2] == (step, "data") for each in seen[slot]]


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    return list({each.digest: each for each in samples}.values())


def _count(samples: Sequence[Sample]) -> int:
    return sum(each.numel for each in samples)


def _means_agree(ours: Sequence[Sample], theirs: Sequence[Sample]) -> bool:
    a, b = (
        [sum(column) / (_count(side) or 1) for column in zip(*(s.sums for s in side), strict=True)]
        for side in (ours, theirs)
    )
    slack = max(each.slack for each in (*ours, *theirs))
    return all(abs(x - y) <= slack * max(abs(x), a[1]) for x, y in zip(a, b, strict=True))
