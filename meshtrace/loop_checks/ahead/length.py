"""How many steps a job has, from the items of its loops and from the tests that leave them.

The loops are read in the step at which meshtrace cuts them short. A training loop that follows, and
the last round of a ``range``, then takes a step or two, and its loops are read as well.
"""

import ast
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshtrace._torch import frames
from meshtrace.capture.events import LoopCut
from meshtrace.loop_checks.ahead.clocks import lightnings_limits, time_limits
from meshtrace.loop_checks.ahead.counts import Counts
from meshtrace.loop_checks.ahead.paces import (
    Key,
    Paces,
    generator_in,
    rounds_left,
    running_loops,
)
from meshtrace.loop_checks.ahead.spans import (
    Look,
    Loop,
    by_loop,
    by_round,
    rest_of,
    span_of,
    steps_by_tests,
)
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.ahead.stage_sizes import StageSizes
from meshtrace.loop_checks.ahead.stages import stages_ahead
from meshtrace.loop_checks.ahead.stops import Stops
from meshtrace.loop_checks.ahead.timers import Timer
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES
from meshtrace.tracing.later.leaving import places_here
from meshtrace.tracing.later.stages import has_stages_left, is_over_a_range


class Stage(NamedTuple):
    """An outermost loop that trains, or one round of a loop whose rounds were all looked at."""

    #: The steps, as meshtrace ran them, in which it was looked at.
    looks: Sequence[int]
    #: Its last step in the real job, or infinity if that is not known.
    last: float
    #: Only the last stage's are known.
    timers: Sequence[Timer] = ()
    #: If ``last`` is not known, but the stage is seen to have an end: the steps that it surely has.
    at_least: float = math.inf


class Rest(NamedTuple):
    """The steps that the real job has left in a running loop."""

    #: The id of its iterator, or that of its frame for a ``while`` loop.
    number: int
    node: ast.For | ast.While | None
    #: All steps to come, and those of its last round. They are infinite if they are not known.
    steps: float
    in_a_round: float
    #: Whether a test ends it before its items run out.
    ends_early: bool
    #: The line of its loop, if that is one over stages in a generator. No cut goes through those.
    hidden_stages: str | None

    def is_cut_by(self, event: LoopCut) -> bool:
        """The line tells apart the ``while`` loops of one frame."""
        node = self.node if isinstance(self.node, ast.While) else None
        is_inside = node is None or node.lineno <= event.line <= (node.end_lineno or 0)
        return self.number == event.number and is_inside


class Length:
    def __init__(self) -> None:
        self._paces, self._counts = Paces(), Counts()
        self._looks: list[Look] = []
        self._is_cut = False
        self._began: float | None = None
        #: By the step of a stage's first look.
        self._timers: dict[int, Sequence[Timer]] = {}
        self._rests: list[Rest] = []
        #: The steps that were left out, and have been added to the script's own counts.
        self.caught_up = 0

    def see_step(self, step: int) -> None:
        self._began = self._began or time.monotonic()
        self._paces.see_step(step, is_cut=self._is_cut)

    def see_counts(self, step: int) -> None:
        """Only note the counts. A few steps in a row of this show how they move."""
        self._counts.look(Stops(running_loops()[0]), step)

    def look(self, step: int, *, is_cut: bool) -> None:
        """``is_cut`` tells whether the loops are being cut short in this step."""
        if self._is_cut and not is_cut:
            return
        running, iterators = running_loops()
        stops = Stops(running)
        self._rests = []
        self._counts.look(stops, step, self.caught_up)
        if not self._is_cut:
            self._counts.learn()
            self._looks.clear()
        self._is_cut = is_cut
        loops = list[Loop]()
        with_rounds = {e.site for look in self._looks for e in look.loops if e.left}
        for each in stops.loops:
            is_last = not any(outer.left or outer.site in with_rounds for outer in loops)
            limits = self._counts.limits_of(each, stops, is_last=is_last)
            rest = iterators.get(each.key) if each.key else None
            # The loops of a generator come next, and tell its length.
            left = 0 if generator_in(rest) in running else min(rounds_left(rest), limits.left)
            loop = Loop(each.site, limits, left, has_stages_left(rest))
            pace = each.key and self._paces.get(each.key)
            loops.append(loop.with_pace(pace, step) if pace else loop)
        if not loops:
            return
        if is_cut and all(loops[0].site != each.loops[0].site for each in self._looks):
            loops = self._with_sizes(loops, stops, iterators, step)
            self._timers[step] = list(self._timers_of(stops, Look(step, loops, None)))
        self._looks.append(look := Look(step, loops, self._counts.lead(stops)))
        for depth, each in reversed(list(enumerate(stops.loops))):
            frame, iterator = running[each.frame], iterators.get(each.key) if each.key else None
            number = id(frame if iterator is None else iterator)
            steps, in_a_round = rest_of(look, depth)
            if generator_in(iterator) in running:  # Each of its items is a round.
                in_a_round = loops[-1].likely
            ends_early = steps < span_of([look._replace(loops=loops[depth:])]).rest
            stages = None
            if loops[depth].has_stages and each.node and frame not in places_here():
                stages = frames.source_name(frames.file_of(frame), each.node.lineno)
            self._rests.append(Rest(number, each.node, steps, in_a_round, ends_early, stages))

    def _timers_of(self, stops: Stops, look: Look) -> Iterator[Timer]:
        """The time that the first stage has been followed for counts towards its limit."""
        spent = 0 if self._looks else time.monotonic() - (self._began or 0)
        for seconds, depth in (*time_limits(stops), *lightnings_limits(stops.running)):
            _, period = rest_of(look, depth)
            yield Timer(spent + seconds, period)

    def _with_sizes(
        self, loops: list[Loop], stops: Stops, iterators: Mapping[Key, object], step: int
    ) -> list[Loop]:
        """Read the later rounds of each loop that has a few, and other loops inside."""
        depths = {
            e.node: n for n, e in enumerate(stops.loops[:-1]) if 0 < loops[n].left <= MAX_ENTRIES
        }
        spots = spots_ahead((), step) if depths else []
        for stages in stages_ahead(spots[0].place.values) if spots else ():
            if (depth := depths.get(stages.loop)) is not None and (key := stops.loops[depth].key):
                inner = list(zip(stops.loops, loops, strict=True))[depth + 1 :]
                reader = StageSizes(stops, self._counts, inner)
                sizes = reader.of(stages, is_a_range=is_over_a_range(iterators[key]))
                loops[depth] = loops[depth]._replace(sizes=sizes)
        return loops

    def rests(self) -> list[Rest]:
        """Return what is left of each loop that ran at the last look, the innermost first."""
        return self._rests

    def stages(self, done: int) -> Iterator[Stage]:
        """Yield the running stage and the later ones, after ``done`` steps were followed."""
        before = 0.0
        for looks in _stages_in(self._looks):
            skipped = before + 1 - looks[0].step if before else 0
            by_items = looks[0].step + skipped + span_of(looks).rest
            ends = (by_items, _end_by_tests(looks, skipped))
            # If the job was never cut short, the look is old, and the job may have outlasted it.
            last = min((each for each in ends if self._is_cut or each >= done), default=math.inf)
            before = max(last, before)
            steps, timers = [each.step for each in looks], self._timers.get(looks[0].step, ())
            is_last = steps[-1] == self._looks[-1].step
            at_least = steps[0] if timers and not is_last else _at_least(looks[0])
            yield Stage(steps, before, timers if is_last else (), at_least + skipped)
            if before == math.inf:
                return


def _at_least(look: Look) -> float:
    """Return the last step of the running round of a loop over stages, or infinity."""
    depth = next((n for n, each in enumerate(look.loops[:-1]) if each.has_stages), None)
    if depth is None or any(each.left == math.inf for each in look.loops[:depth]):
        return math.inf
    rest, _ = rest_of(look, depth + 1)
    return look.step + (rest if rest < math.inf else 0)


def _stages_in(looks: Sequence[Look]) -> Iterator[list[Look]]:
    for own in by_loop(looks):
        loop, rounds = own[0].loops[0], by_round(own)
        is_all_seen = len(rounds) == loop.left + 1 and all(len(each.loops) > 1 for each in own)
        has_no_test = all(e.loops[0].limits.to_the_end == math.inf for e in own)
        if (
            is_all_seen
            and has_no_test
            and all(span_of(e).rest < math.inf for e in by_loop(rounds[0]))
        ):
            for each in rounds:
                yield from _stages_in(each)
        else:
            yield own


def _end_by_tests(looks: Sequence[Look], skipped: float) -> float:
    """Return the step at which a test ends a stage.

    The steps ``skipped`` in earlier stages are added, unless the test counts all the job's steps.
    """
    ends = (
        look.step + (skipped if look.lead is None else look.lead) + steps_by_tests(look)
        for look in looks
    )
    return max((each for each in ends if each < math.inf), default=math.inf)
