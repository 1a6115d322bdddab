"""Holds the first steps of a restarted job against those of the run that went on."""

import math
from collections.abc import Iterator, Sequence

from meshtrace.loop_checks.resume.epochs import COMPARED, keeps_its_epoch
from meshtrace.loop_checks.resume.facts import Forecast, Label, ResumeFacts, StepFacts
from meshtrace.loop_checks.resume.next_epoch import NextEpoch
from meshtrace.loop_checks.resume.origins import Facts
from meshtrace.loop_checks.resume.places import (
    differ_only_by_workers,
    is_only_reordered,
    wrong_place,
)
from meshtrace.loop_checks.resume.problems import Fault, Found

#: What these are called if the loaders are at the right place, and only their order is wrong.
_REORDERED: dict[Fault, Fault] = {"batch": "order", "starts over": "first order"}


class NextSteps:
    def __init__(self, first: Facts, restart: Facts, saved: int, *, is_same_world: bool) -> None:
        """The checkpoint is from after step ``saved``."""
        self._first, self._restart = first, restart
        self._saved, self._is_same_world = saved, is_same_world

    def faults(
        self, own: ResumeFacts, counterpart: ResumeFacts | None
    ) -> Iterator[tuple[Label | None, Found]]:
        """Yield those of one restarted rank, each with the state that it is about, if any."""
        first = counterpart or next(iter(self._first.values()))
        saved = self._saved
        pairs = [
            (first.steps[saved + n], f) for n, f in own.steps.items() if saved + n in first.steps
        ]
        if not pairs:
            return
        yield from _other_values(*pairs[0], first, is_same_world=counterpart is not None)
        if not first.is_as_in_the_job(saved + 1):
            yield from ((None, each) for each in _starting_over(first, own, saved))
            return
        pairs = [each for n, each in enumerate(pairs, 1) if first.is_as_in_the_job(saved + n)]
        rate = self._other_rate(pairs)
        # A forward that makes the updates itself begins the next step early, on its own batch.
        at_the_save, next_batch = first.steps.get(saved), pairs[0][0].batch
        is_early = at_the_save and at_the_save.batch == next_batch != pairs[-1][0].batch
        pairs = pairs[1:] if is_early else pairs
        faults = [_other_counter(*pairs[0], first.steps[1]), rate]
        if counterpart is None:
            faults.append(self._other_rows() or self.next_epoch(own, counterpart).fault())
        else:
            start = saved + 1 + bool(is_early)
            place = wrong_place(pairs, first.steps, start, own.streams)
            data = (place, start) if place else self._other_batch(pairs, first, start)
            if data and data[0] in _REORDERED and not faults[0] and is_only_reordered(*pairs[0]):
                data = _REORDERED[data[0]], start
            if not data or data[0] == "drawn batch":
                data = self.next_epoch(own, counterpart).fault() or data
            generator = _other_generator(*pairs[0], first)
            faults += (data, generator and self._as_a_peers(generator, pairs[0][1], start))
            faults += (
                _other_forecast(wanted, new.forecasts[key], old)
                for old, new in (() if rate else pairs)
                for key, wanted in old.forecasts.items()
                if key in new.forecasts
            )
        yield from ((None, each) for each in faults if each)

    def _as_a_peers(self, fault: Found, new: StepFacts, step: int) -> Found:
        _, *names = fault
        state = new.generators.get(name := str(names[0]), -1)
        for rank, own in self._first.items():
            if step in own.steps and own.steps[step].generators.get(name) == state:
                return "a peer's generator", name, rank
        return fault

    def _other_rate(self, pairs: Sequence[tuple[StepFacts, StepFacts]]) -> Found | None:
        """On another number of ranks, a rate may be scaled by that number."""
        rates = [
            (self._saved + number, got, wanted)
            for number, (old, new) in enumerate(pairs, 1)
            for wanted, got in zip(old.rates, new.rates, strict=False)
        ]
        scale = 1.0
        if not self._is_same_world:
            scale = next((got / wanted for _, got, wanted in rates if got and wanted), 1.0)
        wrong = (e for e in rates if not math.isclose(e[1], e[2] * scale, rel_tol=1e-6))
        return next((("rate", *each) for each in wrong), None)

    def _other_batch(
        self, pairs: Sequence[tuple[StepFacts, StepFacts]], first: ResumeFacts, start: int
    ) -> Found | None:
        """A batch that random numbers have helped to choose is a matter of random state.

        With a generator of the job's own, that holds only if the job has not had the batch before.
        """
        has_drawn, has_own_draws = False, all(old.has_own_draws for old, _ in pairs)
        for number, (old, new) in enumerate(pairs, start):
            has_drawn |= old.has_drawn
            if all(None in (a, b) or a == b for a, b in zip(old.batch, new.batch, strict=False)):
                continue
            starts_over = new.batch == first.steps[1].batch
            earlier = (each.batch for own in self._first.values() for each in own.steps.values())
            is_new = has_own_draws and new.batch not in earlier
            if not (has_drawn or is_new or (first.loader_draws and not starts_over)):
                return "starts over" if starts_over else "batch", number
            is_told = _other_generator(*pairs[0], first) or differ_only_by_workers(pairs)
            return None if is_told else ("drawn batch", number)
        return None

    def next_epoch(self, own: ResumeFacts, counterpart: ResumeFacts | None) -> NextEpoch:
        first = counterpart or next(iter(self._first.values()))

        def differ(pairs: Sequence[tuple[StepFacts, StepFacts]]) -> bool:
            other = self._other_batch(pairs, first, 0)
            is_wrong = other and other[0] != "drawn batch"
            return bool(is_wrong or wrong_place(pairs, {}, 0, own.streams))

        return NextEpoch(first, own, self._saved, differ if self._is_same_world else None)

    def _other_rows(self) -> Found | None:
        """On another number of ranks the batches are cut otherwise, so only their rows tell."""
        step = self._saved + 1

        def rows(run: Facts, number: int) -> set[int]:
            return {
                r for own in run.values() if number in own.steps for r in own.steps[number].rows
            }

        got, wanted = rows(self._restart, 1), rows(self._first, step)
        has_drawn = any(step in o.steps and o.steps[step].has_drawn for o in self._first.values())
        is_from_the_start = got & rows(self._first, 1) and not got & wanted
        is_a_new_epoch = step > 2 and rows(self._first, 1) & wanted
        return (
            ("starts over", step)
            if is_from_the_start and not (has_drawn or is_a_new_epoch)
            else None
        )


def _starting_over(first: ResumeFacts, restart: ResumeFacts, saved: int) -> Iterator[Found]:
    """The step after a cut is not the real job's next one. Yet the restart must not be its first.

    Unless the counts were raised, a job that works its epoch out from them is rightly there again.
    """
    start, old, new = first.steps[1], first.steps[saved + 1], restart.steps[1]
    is_in_doubt = keeps_its_epoch(start, new) and not first.are_counts_raised
    if new.counters == start.counters and (counter := _other_counter(old, new, start)):
        yield counter
    elif is_in_doubt:
        return
    elif (
        new.has_own_loops and keeps_its_epoch(start, new) and new.batch == start.batch != old.batch
    ):
        yield "starts over", saved + 1
    forecasts = [
        _other_forecast(old.forecasts[key], got, step)
        for number, step in restart.steps.items()
        for key, got in step.forecasts.items()
        if key in old.forecasts and got.position < min(number, old.forecasts[key].position)
    ]
    yield from filter(None, forecasts)
    # A rate that starts over is right if it does so in each epoch. It then needs no lost count.
    is_lost = any(
        new.counters.get(e) == n < old.counters.get(e, n) for e, n in start.counters.items()
    )
    number = max(restart.steps.keys() & range(1, min(saved, COMPARED) + 1))
    rates = restart.steps[number].rates
    has_moved = rates not in (first.steps[saved].rates, old.rates, [])
    if is_lost and has_moved and rates == first.steps[number].rates and not any(forecasts):
        yield "first rate", rates[0], number


def _other_values(
    old: StepFacts, new: StepFacts, first: ResumeFacts, *, is_same_world: bool
) -> Iterator[tuple[Label, Found]]:
    for label, wanted in old.values.items():
        got, is_a_count = new.values.get(label), abs(wanted) < 1 << 40
        is_changing = first.steps[1].values.get(label) != wanted and label not in first.broadcast
        if is_changing and got not in (None, wanted) and (is_a_count or is_same_world):
            yield label, ("value", f": {got:g}, and {wanted:g} without one" if is_a_count else "")


def _other_counter(old: StepFacts, new: StepFacts, start: StepFacts) -> Found | None:
    """One counter that goes on is enough, since others may count from the restart on purpose."""
    risen = [name for name, n in old.counters.items() if n > start.counters.get(name, n)]
    shared = [name for name in risen if name in new.counters]
    if not shared or any(old.counters[name] == new.counters[name] for name in shared):
        return None
    name = max(shared, key=old.counters.__getitem__)
    return "counter", name, new.counters[name], old.counters[name]


def _other_generator(old: StepFacts, new: StepFacts, first: ResumeFacts) -> Found | None:
    """Only a generator counts that the job uses in every step, or for the next batch."""
    early = [first.steps[number].generators for number in (1, 2, 3) if number in first.steps]
    lost = [name for name, state in old.generators.items() if new.generators.get(name) != state]
    used = [name for name in lost if len({each.get(name) for each in early}) == len(early) > 1]
    if old.has_drawn and old.batch != new.batch:
        used += (name for name in lost if old.generators[name] != early[0].get(name))
    return ("generator", used[0]) if used else None


def _other_forecast(wanted: Forecast, got: Forecast, step: StepFacts) -> Found | None:
    """A scheduler that has lost its place does no harm if it still gives the same rates.

    One whose rate never changes may take it from a variable of the script's instead.
    """
    if wanted.position == got.position:
        return None
    details = (got.name, got.position, wanted.position)
    if wanted.rates is None or got.rates is None:
        return ("scheduler in doubt", *details) if got.position < wanted.position else None
    pairs = enumerate(zip(wanted.rates, got.rates, strict=False))
    first = next((n for n, each in pairs if not math.isclose(*each, rel_tol=1e-6)), None)
    if first is None or len(set(got.rates)) < 2:
        return None
    # It is an error only if the job is known to have epochs enough to get to the other rate.
    epochs_left = step.loops[0].left if len(step.loops) > 1 else None
    return ("scheduler" if first < (epochs_left or 0) else "scheduler in doubt"), *details
