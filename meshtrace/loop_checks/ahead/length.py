"""How many steps a job has, from the items of its loops and from the tests that leave them.

The loops are looked at in the step at which they are cut short. Whatever the script trains after
that is cut short at once, and is looked at too: a later stage, or the last round of a ``range``.
"""

import itertools
import math
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from meshtrace.loop_checks.ahead.counts import Counts, Limits
from meshtrace.loop_checks.ahead.paces import (
    Pace,
    Paces,
    for_loops,
    generator_in,
    rounds_left,
    running_frames,
)
from meshtrace.loop_checks.ahead.sizes import Numbers, later_items, sizes_ahead
from meshtrace.loop_checks.ahead.stops import Stops

#: After so many rounds, a loop's others are taken to be as long, whatever the loops inside say.
_ENOUGH_ROUNDS = 3


class Stage(NamedTuple):
    """An outermost loop that trains."""

    #: The steps in which it was looked at.
    looks: Sequence[int]
    #: In the real job: the step before its first, or 0 for the followed one, and its last step.
    before: float
    last: float


class _Loop(NamedTuple):
    """A running loop. A figure that is not known is infinite."""

    site: Hashable
    limits: Limits
    #: How many rounds follow the running one.
    left: float
    #: The steps that it has taken, if they were counted, and those of the running round.
    done: int | None
    in_round: int
    #: The steps that its finished rounds have taken on average, and how many those are.
    measured: float | None
    rounds_seen: int
    #: For a loop with none inside, the steps that a round is likely to take.
    likely: float
    #: For one over a few stages: the running one, and those to come.
    items: Sequence[Numbers]


class _Look(NamedTuple):
    step: int
    #: The outermost first.
    loops: Sequence[_Loop]
    #: Whether the tests read a count of all the job's steps.
    counts_all_steps: bool


class _Span(NamedTuple):
    """The steps that a loop has taken, or 0 if that is not known, and those that it still has."""

    done: float
    rest: float
    #: The numbers that may have set its length, for it and for each loop inside.
    bounds: Sequence[Sequence[float]] = ()

    @property
    def whole(self) -> float:
        return (self.done or 1) + self.rest


class Length:
    def __init__(self) -> None:
        self._paces, self._counts = Paces(), Counts()
        self._looks: list[_Look] = []
        self._is_cut = False

    def see_step(self, step: int) -> None:
        self._paces.see_step(step, is_cut=self._is_cut)

    def see_counts(self, step: int) -> None:
        """Only note the counts. A few steps in a row of this show how they move."""
        self._counts.look(Stops(running_frames()), step)

    def look(self, step: int, *, is_cut: bool) -> None:
        """``is_cut`` tells whether the loops are being cut short in this step."""
        stops = Stops(running := running_frames())
        self._counts.look(stops, step)
        self._looks = [each for each in self._looks if each.step < step]
        if not self._is_cut:
            self._counts.learn()
            self._looks.clear()
        self._is_cut |= is_cut
        iterators, loops = for_loops(running), list[_Loop]()
        with_rounds = {e.site for look in self._looks for e in look.loops if e.left}
        for each in stops.loops:
            is_last = not any(outer.left or outer.site in with_rounds for outer in loops)
            limits = self._counts.limits_of(each, stops, is_last=is_last)
            rest = iterators.get(each.key) if each.key else None
            # The loops of a generator come next, and tell its length.
            left = 0 if generator_in(rest) in running else min(rounds_left(rest), limits.left)
            pace = self._paces.get(each.key) if each.key else None
            loops.append(_loop(each.site, limits, left, pace, step, later_items(each, rest)))
        if loops:
            self._looks.append(_Look(step, loops, bool(self._counts.of_all_steps(stops))))

    def stages(self, done: int) -> Iterator[Stage]:
        """``done`` steps were followed. If an early look gave fewer, it has misread the loops."""
        before = 0.0
        for _, group in itertools.groupby(self._looks, lambda each: each.loops[0].site):
            looks = list(group)
            skipped = before + 1 - looks[0].step if before else 0
            ends = [_end_by_tests(each) + skipped * (not each.counts_all_steps) for each in looks]
            by_tests = max((each for each in ends if each < math.inf), default=math.inf)
            ends = [by_tests, looks[0].step + skipped + _span_of(looks, 0).rest]
            last = max(min(e if e >= done or self._is_cut else math.inf for e in ends), before)
            yield Stage([each.step for each in looks], before, last)
            before = last


def _loop(
    site: Hashable,
    limits: Limits,
    left: float,
    pace: Pace | None,
    step: int,
    items: Sequence[Numbers],
) -> _Loop:
    if pace is None:
        return _Loop(site, limits, left, None, 0, None, 0, 1, items)
    done, in_round, each = step + 1 - pace.began, step + 1 - pace.round_began, pace.steps_a_round
    likely = each or pace.earlier or 1
    return _Loop(site, limits, left, done, in_round, each, pace.rounds_seen, likely, items)


def _end_by_tests(look: _Look) -> float:
    """Inside a loop over stages, each stage may have a limit of its own."""
    end = math.inf
    for loop in look.loops:
        end = min(end, look.step + loop.limits.to_the_end)
        if loop.items and loop.measured is None:
            break
    return end


def _in_a_row(looks: Sequence[_Look], depth: int) -> _Span:
    """Add up the loops of one depth that follow one another in a round of the loop around them."""
    inside = (each for each in looks if len(each.loops) > depth)
    groups = itertools.groupby(inside, lambda each: each.loops[depth].site)
    first, *others = [_span_of(list(group), depth) for _, group in groups] or [_Span(1, 0)]
    return first._replace(rest=first.rest + sum(each.whole for each in others))


def _span_of(looks: Sequence[_Look], depth: int) -> _Span:
    """Return that of the loop which is at this depth in all these looks, as of the first."""
    loop, limits = looks[0].loops[depth], looks[0].loops[depth].limits
    if len(looks[0].loops) == depth + 1:
        inner, each, rest = _Span(0, 0), loop.likely, loop.left * loop.likely
    else:
        groups = itertools.groupby(looks, lambda each: each.loops[depth].left)
        inner, *later = (_in_a_row(list(group), depth + 1) for _, group in groups)
        each, rest = _by_rounds(loop, looks[0].step, inner, [each.whole for each in later])
    done = loop.done or inner.done
    if limits.whole < math.inf:
        done = loop.done or limits.whole - min(limits.rest, limits.whole)
    elif not done and depth:
        done = looks[0].loops[depth - 1].in_round
    rest = min(rest, limits.whole - done if limits.whole < math.inf else limits.rest)
    return _Span(done, rest, [(done + rest, (done + rest) / each), *inner.bounds])


def _by_rounds(loop: _Loop, step: int, now: _Span, later: Sequence[float]) -> tuple[float, float]:
    """Return the steps that a round takes, and those that the loop still has.

    ``now`` is of the loops in the running round, and ``later`` has the last round's steps, if any.
    """
    # What was counted also holds any loop that has already ended in this round.
    done = now.done if abs(loop.in_round - now.done) <= 1 else max(now.done, loop.in_round)
    past = loop.limits.past
    whole = done + now.rest if done else (step + now.rest) / (past + 1)
    measured = loop.measured or (step / (past + 1) if past else math.inf)
    if loop.items and (sizes := sizes_ahead(loop.items, now.bounds)) is not None:
        return whole, now.rest + whole * sum(sizes)
    is_regular = loop.in_round <= measured < math.inf
    if is_regular and (loop.rounds_seen >= _ENOUGH_ROUNDS or whole == math.inf):
        return measured, max(measured - (loop.in_round or measured), 0) + loop.left * measured
    if (loop.items and not is_regular) or whole == math.inf:
        return whole, math.inf
    each, unseen = loop.measured or statistics.mean([whole, *later]), loop.left - len(later)
    return each, now.rest + sum(later) + max(unseen, 0) * each
