"""Adds up the steps of loops that lie inside one another, or follow one another."""

import itertools
import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from meshtrace.loop_checks.ahead.counts import Limits
from meshtrace.loop_checks.ahead.paces import Pace

#: After this many rounds, their mean length counts for more than what the loops inside say.
_ENOUGH_ROUNDS = 3
#: Two rounds are alike if their lengths differ by less than this share.
_ALIKE = 0.1


class Size(NamedTuple):
    """The length of one round of a stage loop, as read from the source. Infinity is no limit."""

    steps: float
    #: The steps from now until a test of a lasting count ends that round.
    to_the_end: float


class Loop(NamedTuple):
    """A running loop."""

    site: Hashable
    limits: Limits
    #: How many rounds follow the running one. It is infinite if that is not known.
    left: float
    #: Whether those are a few stages, each of which may have another length.
    has_stages: bool
    #: The steps that it has taken, and those of its running round. They are 0 if not counted.
    done: int = 0
    in_round: int = 0
    #: How many rounds it has finished, and the steps that those took on average.
    rounds_seen: int = 0
    measured: float | None = None
    #: For a loop with none inside, the steps that a round is likely to take.
    likely: float = 1
    #: Those of the running round and of all later ones, if they were read.
    sizes: Sequence[Size] = ()

    def with_pace(self, pace: Pace, step: int) -> "Loop":
        return self._replace(
            done=step + 1 - pace.began,
            in_round=step + 1 - pace.round_began,
            rounds_seen=pace.rounds_seen,
            measured=pace.steps_a_round,
            likely=pace.steps_a_round or pace.earlier or 1,
        )


class Look(NamedTuple):
    step: int
    #: The outermost first.
    loops: Sequence[Loop]
    #: If the tests read a count of all the job's steps: how far that is ahead of ``step``.
    lead: int | None

    def inside(self) -> "Look":
        return self._replace(loops=self.loops[1:])


class Span(NamedTuple):
    """The steps that a loop has taken, or 0 if they were not counted, and those still to come."""

    done: float
    rest: float

    @property
    def whole(self) -> float:
        return (self.done or 1) + self.rest


def by_loop(looks: Sequence[Look]) -> list[list[Look]]:
    """Group looks by their outermost loop."""
    in_loops = (each for each in looks if each.loops)
    return [list(own) for _, own in itertools.groupby(in_loops, lambda e: e.loops[0].site)]


def by_round(looks: Sequence[Look]) -> list[list[Look]]:
    """Group the looks at one loop by its rounds, and leave that loop out of them."""
    groups = itertools.groupby(looks, lambda each: each.loops[0].left)
    return [[each.inside() for each in own] for _, own in groups]


def span_of(looks: Sequence[Look], in_outer_round: int = 0) -> Span:
    """Return the span of one outermost loop, at the time of the first look at it."""
    (loop, *inside), limits = looks[0].loops, looks[0].loops[0].limits
    now, rest = Span(0, 0), loop.left * loop.likely
    if inside:
        running, *later = by_round(looks)
        now = _in_a_row(running, loop.in_round)
        rest = _rest_by_rounds(loop, looks[0].step, now, [_in_a_row(e).whole for e in later])
    if limits.whole < math.inf:
        # A test that holds already has no time at which it begins to hold.
        done = loop.done or limits.whole - (limits.rest if limits.rest <= limits.whole else 0)
        return Span(done, min(rest, limits.whole - done))
    return Span(loop.done or now.done or in_outer_round, min(rest, limits.rest))


def _in_a_row(looks: Sequence[Look], in_round: int = 0) -> Span:
    """Add up the loops that follow one another in one round of the loop around them."""
    if not (loops := by_loop(looks)):
        return Span(1, 0)
    span = span_of(loops[0], in_round)
    return span._replace(rest=span.rest + sum(span_of(each).whole for each in loops[1:]))


def _rest_by_rounds(loop: Loop, step: int, now: Span, later: Sequence[float]) -> float:
    """Return the steps to come, from the running round and the lengths of later ones."""
    past, unseen = loop.limits.past, max(loop.left - len(later), 0)
    # The loop's own count is the higher if another loop inside has already ended in this round.
    done = loop.in_round if loop.in_round > now.done + 1 else now.done
    whole = done + now.rest if done else (step + now.rest) / (past + 1)
    measured = loop.measured or (step / (past + 1) if past else math.inf)
    is_read = math.inf not in (whole, *later)
    if len(loop.sizes) == loop.left + 1 and math.isclose(loop.sizes[0].steps, whole, abs_tol=2):
        return _rest_by_sizes(now.rest, loop.sizes)
    if is_read and later and not unseen:
        return now.rest + sum(later)
    if is_read and not all(math.isclose(each, whole, rel_tol=_ALIKE) for each in later):
        return math.inf  # The rounds differ, so those in between may have any length.
    is_regular = loop.in_round <= measured < math.inf
    if is_regular and (loop.rounds_seen >= _ENOUGH_ROUNDS or not is_read):
        return measured - (loop.in_round or measured) + loop.left * measured
    if not is_read or (loop.has_stages and not (is_regular and math.isclose(measured, whole))):
        return math.inf
    return now.rest + sum(later) + unseen * (loop.measured or statistics.mean([whole, *later]))


def _rest_by_sizes(rest: float, sizes: Sequence[Size]) -> float:
    rest = min(rest, sizes[0].to_the_end)
    for each in sizes[1:]:
        rest = min(rest + each.steps, max(rest, each.to_the_end))
    return rest


def steps_by_tests(look: Look) -> float:
    """Inside a loop over stages, a test may end only the running one."""
    steps = math.inf
    for loop in look.loops:
        steps = min(steps, loop.limits.to_the_end)
        is_open = loop.has_stages and loop is not look.loops[-1] and loop.measured is None
        if is_open or loop.sizes:
            break
    return steps


def rest_of(look: Look, depth: int) -> tuple[float, float]:
    """Return the steps that one running loop has left, and those that its last round takes."""
    own, (loop, *inside) = look._replace(loops=look.loops[depth:]), look.loops[depth:]
    outer = (each.limits.to_the_end for each in look.loops[:depth])
    steps = min(by_items := span_of([own]).rest, steps_by_tests(own), *outer)
    if not inside:
        return steps, loop.likely
    if loop.sizes:
        return steps, loop.sizes[-1].steps
    now = span_of([own.inside()], loop.in_round)
    is_read = 0 < loop.left < math.inf and by_items < math.inf and now.rest < math.inf
    return steps, (by_items - now.rest) / loop.left if is_read else loop.measured or now.whole
