"""How the counts in the loops' stop tests move, and when they will end each loop."""

import ast
import bisect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from meshtrace.loop_checks.ahead.conditions import Count, Rising
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.stops import RunningLoop, Stop, Stops

#: No job has more steps or epochs than this.
_NEVER = 1 << 40
#: This many looks in a row show by how much a count moves in a step, even if it starts again.
LOOKS_IN_A_ROW = 5
#: A library's counts are changed in code that is not read, so only their names tell their kinds.
_OF_ALL_STEPS = re.compile(r"(global_|current_)?step")
_LIMIT = re.compile(r"(?<![a-z])(max|min|num|n|start|total|len|per|epochs)(?![a-z])")

Rates = Mapping[ast.expr, float]


class Limits(NamedTuple):
    """What its tests allow a loop. Each is infinite if they do not tell."""

    #: The steps until a test leaves it for good.
    to_the_end: float
    #: If a test reads a count that starts again with the loop: the steps to come, and all steps.
    rest: float
    whole: float
    #: How many rounds follow the running one, and how many are known to have come before.
    left: float
    past: float


class _Look(NamedTuple):
    step: int
    #: The integers that the loops' tests have read.
    counts: Mapping[ast.expr, int]
    #: The steps that meshtrace has added to the script's own counts.
    added: int


class Counts:
    def __init__(self) -> None:
        self._looks: list[_Look] = []
        #: What each count of steps gains in a step, and which of them have ever started again.
        self._rates: dict[ast.expr, float] = {}
        self._restarting = set[ast.expr]()

    def look(self, stops: Stops, step: int, added: int = 0) -> None:
        counts: dict[ast.expr, int] = {}
        for stop in (stop for loop in stops.loops for stop in loop.stops):
            stops.is_taken(stop, counts.setdefault)
        self._looks = [
            *(each for each in self._looks if each.step < step),
            _Look(step, counts, added),
        ]

    def learn(self) -> None:
        """Take each count to go on as it has in the last looks."""
        for node in self._looks[-1].counts:
            seen = [(each.step, each.counts[node]) for each in self._looks if node in each.counts]
            moves = [(b - a) / (t - s) for (s, a), (t, b) in itertools.pairwise(seen)]
            last = moves[1 - LOOKS_IN_A_ROW :]
            if 0 in last or not last:
                self._rates.pop(node, None)
                continue
            usual = max(last, key=lambda each: (last.count(each), each))
            is_uneven = len(set(last)) > 1 and (min(moves) > 0 or max(moves) < 0)
            mean = (seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0])
            self._rates[node] = mean if is_uneven else usual
            if any(each / usual < 0 for each in moves):
                self._restarting.add(node)

    def _of_all_steps(self, stops: Stops) -> Mapping[ast.expr, int]:
        """Return the counts that are as high as the job's steps, and so outlast its stages.

        Each comes with the steps that have been added to it.
        """
        step, counts, added = self._looks[-1]
        own = (node for node in counts if node in self._rates or name_of(node) in stops.changing)
        return {e: lead for e in own for lead in (0, added) if step + lead - counts[e] in (0, 1)}

    def lead(self, stops: Stops) -> int | None:
        return max(self._of_all_steps(stops).values(), default=None)

    def limits_of(self, loop: RunningLoop, stops: Stops, *, is_last: bool) -> Limits:
        """Unless a loop ``is_last``, one around it will run it again."""
        step, counts, added = self._looks[-1]
        rates = {**dict.fromkeys(self._of_all_steps(stops), 1), **self._rates}
        lasting = {e: rate for e, rate in rates.items() if self._lasts(e, stops, is_last=is_last)}
        passing = {node: rate for node, rate in rates.items() if node not in lasting}
        # A count that is raised at the end of a step does not include this one yet.
        before = (step - 1, step + added - 1)
        is_behind = any(counts.get(e) == rate * n for e, rate in lasting.items() for n in before)
        end = rest = whole = math.inf
        for stop in (each for each in loop.stops if each.guards):
            if is_last or _is_taken(stop, stops, lasting, _NEVER, kind=Count):
                moves_first = _moves_first(lasting, loop, stop, otherwise=is_behind)
                end = min(end, _time_to(stop, stops, lasting) - moves_first)
            rest = min(rest, _time_to(stop, stops, passing) - _moves_first(passing, loop, stop))
            whole = min(whole, _time_to(stop, stops, passing, is_from_zero=True))
        of_rounds = _counts_of_rounds(loop, [each for each in counts if each not in rates])
        rounds = (self._rounds(loop, each, stops, of_rounds) for each in loop.stops)
        return Limits(end, rest, whole, *min(rounds, default=(math.inf, 0)))

    def _rounds(
        self, loop: RunningLoop, stop: Stop, stops: Stops, counts: Sequence[ast.expr]
    ) -> tuple[float, float]:
        """Return how many rounds a test of these counts still allows, and how many were seen."""
        found = [(math.inf if stop.guards else 0, 0.0)]
        for node in counts if stop.guards else ():
            counter = loop.counters.get(name_of(node) or "")
            gain, moves_first = (counter.gain, counter.order < stop.order) if counter else (1, True)
            seen = [each.counts[node] for each in self._looks if node in each.counts]
            past = max((seen[-1] - seen[0]) / gain, 0)
            found.append((_time_to(stop, stops, {node: gain}) - moves_first, past))
        return min(found)

    def _lasts(self, node: ast.expr, stops: Stops, *, is_last: bool) -> bool:
        """Return whether a count goes on from one run of its loop to the next."""
        name = name_of(node) or ""
        is_known = is_last or name in stops.changing or _OF_ALL_STEPS.fullmatch(name)
        return bool(is_known) and name not in stops.reset and node not in self._restarting


def _moves_first(rates: Rates, loop: RunningLoop, stop: Stop, *, otherwise: bool = False) -> bool:
    """Return whether the loop itself moves one of these counts before it comes to the test."""
    own = [each for name, each in loop.counters.items() if name in map(name_of, rates)]
    return any(each.order < stop.order for each in own) if own else otherwise


def _counts_of_rounds(loop: RunningLoop, counts: Sequence[ast.expr]) -> list[ast.expr]:
    """Return those that the loop itself moves, or else those that are named after epochs."""
    own = [each for each in counts if name_of(each) in loop.counters]
    named = ((each, ast.unparse(each)) for each in counts)
    return own or [each for each, name in named if "epoch" in name and not _LIMIT.search(name)]


def _time_to(stop: Stop, stops: Stops, rates: Rates, *, is_from_zero: bool = False) -> float:
    """Return how often the counts must move by their rates, for the loop to be left there."""
    is_taken = partial(_is_taken, stop, stops, rates, is_from_zero=is_from_zero)
    # A count that falls is first held at 0, since the test may be for just that.
    for test in (partial(is_taken, floor=0), is_taken) if rates else ():
        if test(_NEVER) and not test(0):
            return bisect.bisect_left(range(_NEVER), True, key=test)
    return math.inf


def _is_taken(
    stop: Stop,
    stops: Stops,
    rates: Rates,
    times: int,
    *,
    kind: type[Count] = Rising,
    floor: float = -math.inf,
    is_from_zero: bool = False,
) -> bool:
    """A ``Rising`` count equals any number that it has passed, and a plain ``Count`` does not."""

    def move(node: ast.expr, now: int) -> int:
        if node not in rates:
            return now
        later = (0 if is_from_zero else now) + round(rates[node] * times)
        return kind(later) if rates[node] > 0 else int(max(later, floor))

    return stops.is_taken(stop, move)
