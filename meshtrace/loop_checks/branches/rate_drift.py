"""Which weights a trial in the later steps would update at another rate, or at other times."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.optim import Optimizer

from meshtrace.loop_checks.replicas.rate_observer import LearningRates
from meshtrace.loop_checks.replicas.rates import Rate

#: No scheduler is likely to lower a rate by just this factor.
_LOWERED_BY = 0.37


class RateEnding(NamedTuple):
    """A trial's updates, at the point where it was stopped."""

    #: The step at whose start that was, or None at the end of the run.
    step: int | None
    #: How many updates came before the trial, and its own.
    first: int
    used: Sequence[Rate]
    #: The groups whose rate a scheduler would have lowered too late for any of these.
    lowered: Collection[int]
    #: At the end of a run that was cut short: the rates that a further update would use.
    next_rates: Mapping[int, float]


class RateDrift:
    needs_a_control = True

    def __init__(self, rates: LearningRates, peers: Iterable[int]) -> None:
        self._rates, self._peers = rates, set(peers) - {rates.rank.number}
        #: What each ``ReduceLROnPlateau`` was given, in order.
        self.metrics: list[float] = []
        rates.before_plateau = self._see_plateau
        #: In a trial: the rank's metrics, and for each group the updates before it was lowered.
        self._expected: Sequence[float] = ()
        self._lowered: dict[int, int] = {}
        self._first = 0

    def become_a_trial(self, metrics: Sequence[float]) -> None:
        self._expected, self._first = metrics, len(self._rates.used)

    def _see_plateau(self, optimizer: Optimizer, metric: float) -> None:
        """A trial is shorter than a scheduler's patience, so another metric acts at once."""
        index = len(self.metrics)
        self.metrics.append(metric)
        if index < len(self._expected) and metric != self._expected[index]:
            for group in optimizer.param_groups:
                group["lr"] *= _LOWERED_BY
            for number in self._rates.groups_of(optimizer):
                self._lowered.setdefault(number, len(self._rates.used))

    def ending(self, step: int | None) -> RateEnding:
        used = self._rates.used
        lowered = [group for group, count in self._lowered.items() if count == len(used)]
        late = (lowered, self._rates.next_rates()) if step is None else ([], {})
        return RateEnding(step, self._first, used[self._first :], *late)

    def of(self, end: RateEnding | None) -> dict[int, list[str]]:
        """In the rank, return for each peer the weights whose updates the trial has changed."""
        if end is None:
            return {}
        groups = {group for group, _ in self._changes(end)} | self._changed_too_late(end)
        names = [name for each in sorted(groups) for name in self._rates.groups[each].weights]
        return dict.fromkeys(self._peers if names else (), names)

    def is_of_a_rate(self, end: RateEnding) -> bool:
        """Return whether a rate has changed, and not only which updates are made."""
        return bool(self._changed_too_late(end)) or max(self._changes(end).values(), default=0) > 1

    def _changed_too_late(self, end: RateEnding) -> set[int]:
        ours = self._rates.next_rates()
        changed = (n for n, rate in end.next_rates.items() if ours.get(n, rate) != rate)
        return {*end.lowered, *changed}

    def _changes(self, end: RateEnding) -> Counter[tuple[int, int]]:
        """Count the updates that only the rank or only the trial makes, by group and place."""
        calls = len(self._rates.stream.notes.journal.collectives)
        # A rank that was stopped may lack the update after its last call.
        calls += 0 if self._rates.rank.was_stopped else 1
        limits = (sys.maxsize, calls) if end.step is None else (end.step, sys.maxsize)
        ours, theirs = (
            Counter(
                (each.group, each.calls, each.value)
                for each in used
                if each.step < limits[0] and each.calls < limits[1]
            )
            for used in (self._rates.used[end.first :], end.used)
        )
        return Counter(each[:2] for each in (ours - theirs) + (theirs - ours))
