"""Adds up the steps of loops that lie inside one another, or follow one another."""

import itertools
import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from meshtrace.loop_checks.ahead.counts import Limits
from meshtrace.loop_checks.ahead.paces import Pace
from meshtrace.loop_checks.ahead.sizes import Numbers, sizes_ahead

#: After so many rounds, a loop's others are taken to be as long, whatever the loops inside say.
_ENOUGH_ROUNDS = 3


class Loop(NamedTuple):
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


class Look(NamedTuple):
    step: int
    #: The outermost first.
    loops: Sequence[Loop]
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


def loop_at(
    site: Hashable,
    limits: Limits,
    left: float,
    pace: Pace | None,
    step: int,
    items: Sequence[Numbers],
) -> Loop:
    if pace is None:
        return Loop(site, limits, left, None, 0, None, 0, 1, items)
    done, in_round, each = step + 1 - pace.began, step + 1 - pace.round_began, pace.steps_a_round
    likely = each or pace.earlier or 1
    return Loop(site, limits, left, done, in_round, each, pace.rounds_seen, likely, items)


def steps_left(looks: Sequence[Look]) -> float:
    """Return those of an outermost loop after the first of these looks at it."""
    return _span_of(looks, 0).rest


def _in_a_row(looks: Sequence[Look], depth: int) -> _Span:
    """Add up the loops of one depth that follow one another in a round of the loop around them."""
    inside = (each for each in looks if len(each.loops) > depth)
    groups = itertools.groupby(inside, lambda each: each.loops[depth].site)
    first, *others = [_span_of(list(group), depth) for _, group in groups] or [_Span(1, 0)]
    return first._replace(rest=first.rest + sum(each.whole for each in others))


def _span_of(looks: Sequence[Look], depth: int) -> _Span:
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


def _by_rounds(loop: Loop, step: int, now: _Span, later: Sequence[float]) -> tuple[float, float]:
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
    if (loop.items and not is_regular) or math.inf in (whole, *later):
        return whole, math.inf
    each, unseen = loop.measured or statistics.mean([whole, *later]), loop.left - len(later)
    return each, now.rest + sum(later) + max(unseen, 0) * each
