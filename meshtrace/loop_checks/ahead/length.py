"""How many steps a job has, from the items of its loops and from the tests that leave them."""

import ast
import bisect
import math
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import NamedTuple

from meshtrace._torch.loaders import LoaderIterator, batches_given
from meshtrace.loop_checks.ahead.conditions import Rising
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.sources import is_read
from meshtrace.loop_checks.ahead.stops import Key, RunningLoop, Stop, Stops, for_loops
from meshtrace.tracing.later.iterators import items_left, parts_of
from meshtrace.tracing.later.leaving import places_here

#: No job has more steps or epochs than this.
_NEVER = 1 << 40
#: So many rounds of a loop tell how many steps each takes.
_ENOUGH_ROUNDS = 32
#: A count that rises between each two of so many looks does so in every step.
_EARLY_LOOKS = 3
#: A library's counts are changed in code that is not read, so only their names tell their kinds.
_OF_ALL_STEPS = re.compile(r"(global_|current_)?step")
_LIMIT = re.compile(r"max|min|num|start|total|len|per|epochs\b|\bn_")


@dataclass
class _Pace:
    """How a ``for`` loop gets on, until it begins anew."""

    #: When it was first seen and when it last moved: the step, and a count that falls each round.
    first: tuple[int, int]
    last: tuple[int, int]
    #: How many rounds were left at first, if that is known.
    left: int | None
    is_settled: bool = False

    def see(self, step: int, count: int) -> None:
        if count < self.last[1] and not self.is_settled:
            self.last = (step, count)
        self.is_settled |= count > self.last[1] or self.first[1] - count >= _ENOUGH_ROUNDS

    @property
    def steps_a_round(self) -> float | None:
        rounds = self.first[1] - self.last[1]
        return (self.last[0] - self.first[0]) / rounds if rounds else None


class _Look(NamedTuple):
    step: int
    #: The integers that the loops' tests have read.
    counts: Mapping[ast.expr, int]


class _Limits(NamedTuple):
    """What its tests allow a loop. Each is infinite if they do not tell."""

    key: Key | None
    #: The job's last step, and the steps from the loop's start to its end.
    last_step: float
    steps: float
    #: How many more rounds it has, with the running one, and at least how many steps each takes.
    rounds: float
    steps_a_round: float


class Length:
    def __init__(self) -> None:
        self._paces: dict[Key, _Pace] = {}
        self._is_settled = False
        self._looks: list[_Look] = []
        #: Those of the loops at the last look, the outermost first.
        self._limits: list[_Limits] = []

    def see_step(self, step: int) -> None:
        """Note how far each ``for`` loop has come. That is quick, and reads no source."""
        if self._is_settled:
            return
        loops = for_loops(_running())
        for key, rest in loops.items():
            left = count = items_left(rest)
            if left is None and (loader := _loader_in(rest)) is not None:
                count = -batches_given(loader)
            if count is not None:
                pace = self._paces.setdefault(key, _Pace((step, count), (step, count), left))
                pace.see(step, count)
        paces = map(self._paces.get, loops)
        self._is_settled = bool(loops) and all(each and each.is_settled for each in paces)

    def look(self, step: int) -> None:
        """Read the tests. Each count is taken to go on as it has from look to look."""
        stops, counts = Stops(running := _running()), dict[ast.expr, int]()
        loops, self._is_settled = for_loops(running), False
        for key, rest in loops.items():
            pace, loader = self._paces.get(key), _loader_in(rest)
            if pace and pace.left is None and loader is not None:
                with suppress(Exception):  # A sampler or a stream of the user's may have no length.
                    pace.left = max(len(loader) + pace.first[1], 0)
        for stop in (stop for loop in stops.loops for stop in loop.stops):
            stops.is_taken(stop, counts.setdefault)
        self._looks.append(_Look(step, counts))
        self._limits = [self._limits_of(loop, stops) for loop in stops.loops]
        for number, each in enumerate(self._limits):
            if each.key and _generator_in(loops.get(each.key)) in running:
                self._limits[number] = each._replace(rounds=1)  # The generator's loops follow.

    def last_step(self, done: int) -> int | None:
        """Return None if it is not known. A limit that the job has passed was misread."""
        steps, since = math.inf, 0
        for limits in reversed(self._limits):
            pace = self._paces.get(limits.key) if limits.key else None
            each = (pace and pace.steps_a_round) or steps
            each = limits.steps_a_round if each == math.inf else each
            since = pace.first[0] - 1 if pace else 0
            ends = [limits.steps]
            if each < math.inf and pace and pace.left is not None:
                ends.append(pace.left * each + max(each, 1))
            if each < math.inf and limits.rounds < math.inf:
                is_outermost = limits is self._limits[0]
                before = (self._looks[-1].step - 1) // each if is_outermost else 0
                ends.append((before + limits.rounds) * each)
            steps = min(ends)
        ends = [since + steps, *(each.last_step for each in self._limits)]
        return min((round(each) for each in ends if done <= each < math.inf), default=None)

    def _limits_of(self, loop: RunningLoop, stops: Stops) -> _Limits:
        look, is_outermost = self._looks[-1], loop is stops.loops[0]
        rates = self._rates(self._looks[:_EARLY_LOOKS])

        def is_lasting(name: str) -> bool:
            is_known = is_outermost or name in stops.changing or _OF_ALL_STEPS.fullmatch(name)
            return bool(is_known) and name not in stops.reset

        lasting = self._rates(self._looks)
        lasting = {node: rate for node, rate in lasting.items() if is_lasting(name_of(node) or "")}
        # A count of finished steps has yet to count this one.
        is_behind = any(look.counts.get(e) == rate * (look.step - 1) for e, rate in lasting.items())
        last = steps = rounds = each_round = math.inf
        for stop in loop.stops:
            if not stop.guards:
                rounds = 1
                continue
            last = min(last, look.step - is_behind + _time_to(stop, stops, lasting))
            if not is_outermost:
                steps = min(steps, _time_to(stop, stops, rates, is_from_zero=True))
            for node in _counts_of_rounds(loop, [e for e in look.counts if e not in rates]):
                lags = loop.counters.get(name_of(node) or "", stop.order) > stop.order
                if (found := _time_to(stop, stops, {node: 1}) + lags) < rounds:
                    past = look.counts[node] - self._looks[0].counts.get(node, look.counts[node])
                    rounds, each_round = found, look.step / (past + 1) if past > 0 else math.inf
        return _Limits(loop.key, last, steps, rounds, each_round)

    @staticmethod
    def _rates(looks: Sequence[_Look]) -> dict[ast.expr, float]:
        """Return by how much each count rises in a step, if it has risen from look to look."""
        series = {node: [each.counts.get(node, 0) for each in looks] for node in looks[0].counts}
        return {
            node: (values[-1] - values[0]) / (looks[-1].step - looks[0].step)
            for node, values in series.items()
            if len(values) > 1 and all(map(operator.lt, values, values[1:]))
        }


def _counts_of_rounds(loop: RunningLoop, counts: Sequence[ast.expr]) -> list[ast.expr]:
    """Return those that the loop itself raises, or else those that are named after epochs."""
    own = [each for each in counts if name_of(each) in loop.counters]
    named = ((each, ast.unparse(each)) for each in counts)
    return own or [each for each, name in named if "epoch" in name and not _LIMIT.search(name)]


def _time_to(
    stop: Stop, stops: Stops, rates: Mapping[ast.expr, float], *, is_from_zero: bool = False
) -> float:
    """Return how often the counts must rise by their rates, for the loop to be left there."""

    def is_taken(times: int) -> bool:
        def move(node: ast.expr, now: int) -> int:
            start = 0 if is_from_zero else now
            return Rising(start + round(rates[node] * times)) if node in rates else now

        return stops.is_taken(stop, move)

    if not (rates and is_taken(_NEVER)) or is_taken(0):
        return math.inf
    return bisect.bisect_left(range(_NEVER), True, key=is_taken)


def _running() -> list[FrameType]:
    """Return the user's frames, the outermost first, and those of generators that they go over."""
    found = []
    for frame in reversed(list(places_here())):
        found.append(frame)
        while (loops := for_loops(found[-1:])) and (inner := _generator_in([*loops.values()][-1])):
            found.append(inner)
    return found


def _generator_in(rest: object) -> FrameType | None:
    """Return the frame of a generator of the user's, if nothing else tells a loop's length."""
    generators = (each for each in parts_of(rest) if type(each) is GeneratorType)
    own = (e for e in generators if not e.gi_running and is_read(e.gi_code.co_filename))
    return None if items_left(rest) is not None else next((each.gi_frame for each in own), None)


def _loader_in(rest: object) -> LoaderIterator | None:
    return next((each for each in parts_of(rest) if issubclass(type(each), LoaderIterator)), None)
