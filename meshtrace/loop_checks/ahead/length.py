"""How many steps a job has, from the items of its loops and from the tests that leave them.

The loops are looked at in the step at which they are cut short. Whatever the script trains after
that is cut short at once, and is looked at too: a later stage, or the last round of a ``range``.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshtrace.loop_checks.ahead.counts import Counts
from meshtrace.loop_checks.ahead.paces import (
    Paces,
    for_loops,
    generator_in,
    rounds_left,
    running_frames,
)
from meshtrace.loop_checks.ahead.sizes import later_items
from meshtrace.loop_checks.ahead.spans import Look, Loop, loop_at, steps_left
from meshtrace.loop_checks.ahead.stops import Stops


class Stage(NamedTuple):
    """An outermost loop that trains."""

    #: The steps in which it was looked at.
    looks: Sequence[int]
    #: In the real job: the step before its first, or 0 for the followed one, and its last step.
    before: float
    last: float


class Length:
    def __init__(self) -> None:
        self._paces, self._counts = Paces(), Counts()
        self._looks: list[Look] = []
        self._is_cut = False

    def see_step(self, step: int) -> None:
        self._paces.see_step(step, is_cut=self._is_cut)

    def see_counts(self, step: int) -> None:
        """Only note the counts. A few steps in a row of this show how they move."""
        self._counts.look(Stops(running_frames()), step)

    def look(self, step: int, *, is_cut: bool) -> None:
        """``is_cut`` tells whether the loops are being cut short in this step."""
        if self._is_cut and not is_cut:
            return
        stops = Stops(running := running_frames())
        self._counts.look(stops, step)
        if not self._is_cut:
            self._counts.learn()
            self._looks.clear()
        self._is_cut = is_cut
        iterators, loops = for_loops(running), list[Loop]()
        with_rounds = {e.site for look in self._looks for e in look.loops if e.left}
        for each in stops.loops:
            is_last = not any(outer.left or outer.site in with_rounds for outer in loops)
            limits = self._counts.limits_of(each, stops, is_last=is_last)
            rest = iterators.get(each.key) if each.key else None
            # The loops of a generator come next, and tell its length.
            left = 0 if generator_in(rest) in running else min(rounds_left(rest), limits.left)
            pace = self._paces.get(each.key) if each.key else None
            loops.append(loop_at(each.site, limits, left, pace, step, later_items(each, rest)))
        if loops:
            self._looks.append(Look(step, loops, bool(self._counts.of_all_steps(stops))))

    def stages(self, done: int) -> Iterator[Stage]:
        """``done`` steps were followed. If an early look gave fewer, it has misread the loops."""
        before = 0.0
        for _, group in itertools.groupby(self._looks, lambda each: each.loops[0].site):
            looks = list(group)
            skipped = before + 1 - looks[0].step if before else 0
            ends = [_end_by_tests(each) + skipped * (not each.counts_all_steps) for each in looks]
            by_tests = max((each for each in ends if each < math.inf), default=math.inf)
            ends = [by_tests, looks[0].step + skipped + steps_left(looks)]
            last = max(min(e if e >= done or self._is_cut else math.inf for e in ends), before)
            yield Stage([each.step for each in looks], before, last)
            if (before := last) == math.inf:
                return


def _end_by_tests(look: Look) -> float:
    """Inside a loop over stages, each stage may have a limit of its own."""
    end = math.inf
    for loop in look.loops:
        end = min(end, look.step + loop.limits.to_the_end)
        if loop.items and loop.measured is None:
            break
    return end
