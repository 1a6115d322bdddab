"""Replicas that later steps update at different learning rates. This loads no torch.

Those steps' updates are replayed, so the weights themselves cannot show it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshtrace.ir.finding import Problem
from meshtrace.loop_checks.replicas.check import IsAllowed, Replicas
from meshtrace.loop_checks.replicas.pairs import Pair
from meshtrace.loop_checks.replicas.problems import Diverged, RatesDiffer

#: A rate that has gone through a float32 tensor on its way to another rank is still the same.
_TOLERANCE = 1e-6


class Rate(NamedTuple):
    """The learning rate of one update of a group of weights."""

    step: int
    #: How many collectives the rank had started.
    calls: int
    group: int
    #: None for a tensor.
    value: float | None
    #: The line at which a scheduler has stepped since the update before.
    set_at: str | None


class RatedGroup(NamedTuple):
    weights: tuple[str, ...]
    updated_at: str | None


@dataclass(frozen=True)
class Rates:
    groups: Sequence[RatedGroup]
    #: Those of the later steps, and of the traced ones.
    used: Sequence[Rate]
    traced: Sequence[Rate]
    has_joins: bool

    def moment(self, rate: Rate) -> int:
        """Under ``Join``, ranks make the same calls, but not the same number of steps."""
        return rate.calls if self.has_joins else rate.step


def check_rates(
    pairs: Iterable[Pair], rates: Mapping[int, Rates], is_allowed: IsAllowed
) -> list[RatesDiffer]:
    """Return the first update whose rate differs, on the nearest pair of ranks that has one."""
    for pair in (pair for pair in pairs if rates.keys() >= set(pair.ranks)):
        replicas, (ours, theirs) = Replicas(pair), (rates[rank] for rank in pair.ranks)
        for group, own, other in _first_differences(ours, theirs):
            source = own.set_at or other.set_at
            if names := replicas.updated_apart(group.weights, is_allowed, source):
                assert own.value is not None and other.value is not None
                problem = RatesDiffer(
                    ranks=pair.ranks,
                    axes=pair.axes,
                    names=names,
                    step=own.step,
                    rates=(own.value, other.value),
                    set_at=(own.set_at, other.set_at),
                    updated_at=group.updated_at,
                )
                return [problem]
    return []


def by_their_rates(
    diverged: Sequence[Problem],
    pairs: Iterable[Pair],
    rates: Mapping[int, Rates],
    is_allowed: IsAllowed,
) -> Sequence[Problem]:
    """If weights part in the update of a traced step, name the rates that have caused it."""
    traced = {rank: replace(own, used=own.traced) for rank, own in rates.items()}
    for cause in check_rates(pairs, traced, is_allowed) if diverged else ():
        at = (cause.step, cause.updated_at)
        if all(isinstance(e, Diverged) and (e.after, e.source) == at for e in diverged):
            return [cause]
    return diverged


def _first_differences(ours: Rates, theirs: Rates) -> Iterator[tuple[RatedGroup, Rate, Rate]]:
    numbers = {group.weights: number for number, group in enumerate(theirs.groups)}
    partners = {n: numbers.get(group.weights) for n, group in enumerate(ours.groups)}
    others = {(ours.moment(each), each.group): each for each in reversed(theirs.used)}
    for own in ours.used:
        partner = partners[own.group]
        other = None if partner is None else others.pop((ours.moment(own), partner), None)
        if other is None or own.value is None or other.value is None:
            continue
        if not math.isclose(own.value, other.value, rel_tol=_TOLERANCE):
            partners[own.group] = None
            yield ours.groups[own.group], own, other
