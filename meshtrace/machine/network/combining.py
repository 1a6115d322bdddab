"""A collective's result, from the tensors of the members that are traced.

A member that is not traced is taken to send what the nearest traced one of its kind does. Short
rows of integers that grow evenly with the rank, as the rank itself does, are continued instead.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch

_MAX_CONTINUED = 64
_PAIRWISE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Contributors(NamedTuple):
    """The ranks whose values go into results."""

    ranks: Sequence[int]
    #: If it is known: a number for each rank of the world, equal for those of one kind.
    kinds: Sequence[int] = ()

    def kinds_in(self, members: Sequence[int]) -> Sequence[int]:
        return [self.kinds[rank] for rank in members] if self.kinds else [0] * len(members)


def of_all_members(
    known: Mapping[int, torch.Tensor], kinds: Sequence[int], *, may_continue: bool
) -> list[torch.Tensor]:
    """Return a tensor for each position in the group, from those of some positions."""
    places, members = sorted(known), len(kinds)
    if len(places) < members and may_continue and (slope := _slope(known, places)) is not None:
        return [known[places[0]] + slope * (place - places[0]) for place in range(members)]
    alike = {kind: [at for at in places if kinds[at] == kind] or places for kind in set(kinds)}
    middles = {k: [(a + b) / 2 for a, b in itertools.pairwise(at)] for k, at in alike.items()}
    return [known[alike[k][bisect.bisect_left(middles[k], at)]] for at, k in enumerate(kinds)]


def is_certain(sent: Mapping[int, Hashable], kinds: Sequence[int]) -> bool:
    """Return whether what some positions have sent tells what all the others would."""
    if len(set(sent.values())) == 1:
        return len(sent) > 1
    by_kind = {(kinds[at], value) for at, value in sent.items()}
    has_twins = len(by_kind) < len(sent)
    return has_twins and sorted(kind for kind, _ in by_kind) == sorted(set(kinds))


def _slope(known: Mapping[int, torch.Tensor], places: Sequence[int]) -> torch.Tensor | None:
    first, last = known[places[0]], known[places[-1]]
    if len(places) < 2 or first.numel() > _MAX_CONTINUED or first.dtype is torch.bool:
        return None
    if first.is_complex() or any(tensor.shape != first.shape for tensor in known.values()):
        return None
    slope = (last - first) // (places[-1] - places[0])
    fits = all(torch.equal(known[at], first + slope * (at - places[0])) for at in places)
    return slope if fits and slope.any() else None


def reduced(tensors: Sequence[torch.Tensor], how: str) -> torch.Tensor:
    if how in _PAIRWISE:
        return reduce(_PAIRWISE[how], tensors)
    if tensors[0].dtype is torch.bool:
        return reduce(torch.logical_or, tensors)
    distinct, counts = {id(each): each for each in tensors}, Counter(map(id, tensors))
    total = reduce(torch.add, (tensor * counts[key] for key, tensor in distinct.items()))
    return (total / len(tensors)).to(total.dtype) if how == "avg" else total


def share_of(
    tensors: Sequence[torch.Tensor], splits: Sequence[int], position: int, members: int
) -> torch.Tensor:
    """Return what a member's all_to_all or scatter holds for one position."""
    if len(tensors) == members:
        return tensors[position]
    rows = torch.atleast_1d(tensors[0])
    sizes = splits or [len(rows) // members] * members
    return rows[sum(sizes[:position]) : sum(sizes[: position + 1])]
