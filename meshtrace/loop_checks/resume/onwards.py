"""Takes a rank from the steps after a save, or after a restart, to the start of the next epoch.

A long epoch is cut short at the same step in both runs. Its iterators are used up and not dropped,
since a sampler may forget the place of the restart only once it has given its last index.
If the epoch has several loaders, the next one is compared too, and then the last is cut short.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from meshtrace._torch.loaders import LoaderIterator, batches_left
from meshtrace.loop_checks.ahead.paces import rounds_left
from meshtrace.loop_checks.resume import epochs
from meshtrace.loop_checks.resume.facts import Round, StepFacts
from meshtrace.loop_checks.resume.fetches import AllFetches
from meshtrace.loop_checks.resume.places import MAX_SHIFT
from meshtrace.tracing.later.iterators import count_on, items_left, parts_of
from meshtrace.tracing.later.leaving import iterators_here
from meshtrace.tracing.later.watchdog import watchdog
from meshtrace.tracing.rank import Rank

#: How long items are skipped, if their number is known and if they may never end.
_SECONDS, _SECONDS_IF_ENDLESS = 5.0, 0.5
#: A stream may wait for good for what the loop would give it.
_SECONDS_FOR_AN_ITEM = 2.0
#: When time is up, ranks are told to leave their loops within so many steps.
_STEPS_TO_LEAVE = 2


class Onwards:
    def __init__(self, rank: Rank, fetches: AllFetches, *, is_restart: bool) -> None:
        self._rank, self._fetches, self._is_restart = rank, fetches, is_restart
        self._traced = max(rank.plan.steps or 0, epochs.COMPARED)
        #: The step of the save, once the restart has loaded it. For the restart itself that is 0.
        self.saved: int | None = 0 if is_restart else None
        #: The step during which the epoch was cut short.
        self.cut_at: int | None = None
        #: Whether there is a next epoch, and it took too long to get there.
        self.was_too_slow = False
        #: Once the epoch has gone on in another loader: how many steps came before that one, and
        #: the depth of the loop over epochs.
        self._outer: tuple[int, int] | None = None
        self._loops: list[tuple[Any, int]] = []
        self._numbers = itertools.count(1)

    def rounds(self) -> list[Round]:
        """Return where each running loop is. It is to be called once in each step."""
        known = {id(each): number for each, number in self._loops} | {id(None): 0}
        self._loops = [
            (each, known[id(each)] if id(each) in known else next(self._numbers))
            for each in iterators_here()
        ]
        return [Round(number, items_left(each)) for each, number in self._loops]

    def see_start(self, steps: Mapping[int, StepFacts]) -> None:
        """At the start of a step: end the rank if enough is seen, or cut the epoch short."""
        rank, step, last = self._rank, self._rank.steps.current, self._rank.last_step
        if last is None:
            return
        # A rank that has not saved anything learns of the save from its new last step.
        if self.saved is None and last != rank.plan.until and last > step + _STEPS_TO_LEAVE:
            self.saved = last - epochs.most_steps(self._traced)
        if self.saved is None or step <= self.saved + self._traced:
            return
        since = [steps[n] for n in range(self.saved + 1, step + 1) if n in steps]
        has_stream = any(e.samples is None for each in since for e in each.fetched.values())
        if has_stream and len(since) <= self._traced + MAX_SHIFT and step < last:
            return
        before = [each for number, each in steps.items() if number <= self.saved + 1]
        if step >= last or not (self._is_restart or epochs.is_mid_epoch(before)):
            rank.stop()
        if not self._outer:
            self._to_the_next_loader(since)
        if self._outer:
            self._to_the_next_round(since, *self._outer)

    def _to_the_next_loader(self, since: Sequence[StepFacts]) -> None:
        loaders = since[-1].fetched.keys() & since[-2].fetched.keys()
        starts = [epochs.next_epoch(since, each) for each in loaders or [None]]
        start = max(each or len(since) for each in starts)
        if len(since) - start >= epochs.COMPARED:
            depth = epochs.outer_loop(since[start - 1], since[start])
            if depth is None or since[start].loops[depth].left == 0:
                self._rank.stop()
            self._outer = start, depth
        elif self.cut_at is None and start == len(since) and not self._ends_soon(since):
            self._cut_or_stop(since)

    def _to_the_next_round(self, since: Sequence[StepFacts], start: int, outer: int) -> None:
        if first := epochs.next_round(since, start, outer):
            if len(since) - first >= epochs.COMPARED:
                self._rank.stop()
        elif (depth := epochs.epoch_loop(since[-2:]) or 0) > outer:
            self._cut_or_stop(since, between=range(outer + 1, depth))

    def _cut_or_stop(self, since: Sequence[StepFacts], between: Iterable[int] = ()) -> None:
        """Cut the innermost loop short, and take those at the depths ``between`` to their ends."""
        self.cut_at = self.cut_at or self._rank.steps.current
        with suppress(Exception):  # The iterators run the script's own code.
            for depth in between:
                if left := since[-1].loops[depth].left:
                    self._use_up(partial(next, self._loops[depth][0]), left - 1)
            if self._cut_short(since):
                return
        self._rank.stop()

    def see_long_evaluation(self) -> None:
        """One that the cut has brought about is cut short too."""
        for loader in self._fetches.since_the_step() if self.cut_at else ():
            if batches_left(loader):
                self._skip(loader, batches_left(loader))

    def _ends_soon(self, since: Sequence[StepFacts]) -> bool:
        depth = epochs.epoch_loop(since[-2:])
        left = since[-1].loops[depth].left if depth else None
        return left is not None and len(since) + left <= self._traced + MAX_SHIFT

    def _cut_short(self, since: Sequence[StepFacts]) -> bool:
        """Return whether the next epoch can now be reached."""
        before, now = since[-2:]
        depth, keys = epochs.epoch_loop([before, now]), epochs.loaders_of([before, now])
        if depth and all(each.left == 0 for each in now.loops[:depth]):
            return False
        loop, left = (self._loops[depth][0], now.loops[depth].left) if depth else (None, None)
        loaders, parts = [self._fetches.iterators[key] for key in keys], list(parts_of(loop))
        if not loaders:
            if not isinstance(loop, Iterator):
                return False
            self.was_too_slow = not self._use_up(loop.__next__, _all_but_one(left))
            return not self.was_too_slow
        counts = [_all_but_one(batches_left(each)) for each in loaders]
        if depth and left and not any(issubclass(type(e), LoaderIterator) for e in parts):
            # The loop only counts, and its body takes the batches.
            rounds = (before.loops[depth].left or 0) - left
            batches = (now.fetched[key].place - before.fetched[key].place for key in keys)
            counts = [(left - 1) * each // rounds for each in batches]
            self._use_up(partial(next, loop), left - 1)
        else:
            for each in (each for each in parts if type(each) is enumerate):
                count_on(each, min(count or 0 for count in counts))
        is_done = all(map(self._skip, loaders, counts))
        self.was_too_slow = not is_done and bool(depth or any(map(_has_an_end, loaders)))
        return is_done

    def _skip(self, loader: LoaderIterator, count: int | None) -> bool:
        return self._use_up(
            partial(self._fetches.skip, loader), count, has_an_end=_has_an_end(loader)
        )

    def _use_up(
        self, take: Callable[[], object], count: int | None, *, has_an_end: bool = False
    ) -> bool:
        """Take so many items, or all. Return False if that takes too long."""
        seconds = _SECONDS if count or has_an_end else _SECONDS_IF_ENDLESS
        end = time.perf_counter() + seconds
        numbers: Iterable[int] = itertools.count() if count is None else range(count)
        with suppress(StopIteration), watchdog(seconds + _SECONDS_FOR_AN_ITEM, self._give_up):
            for _ in numbers:
                take()
                if time.perf_counter() > end:
                    return False
        return True

    def _give_up(self) -> None:
        self.was_too_slow = True
        self._rank.stop()


def _has_an_end(loader: LoaderIterator) -> bool:
    return rounds_left(loader) < math.inf


def _all_but_one(left: int | None) -> int | None:
    """An epoch's last round is run, since a script may test for it."""
    return left and left - 1
