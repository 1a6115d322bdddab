"""Finds what the skipped steps of a loop would do, that none of the steps which are run does.

The real job may then need more memory than any step shows, and later training may need less.
"""

import ast
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from meshtrace.ir.estimates import Uncounted
from meshtrace.loop_checks.ahead.conditions import Condition, Gauge
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.harmless import acting, are_harmless
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.spots import spots_after
from meshtrace.loop_checks.ahead.tallies import Tally, scheduled_in
from meshtrace.loop_checks.ahead.walk import Spot


class _Branch(NamedTuple):
    spot: Spot
    #: What its test must give, and when it is taken.
    holds: bool
    when: Condition

    @property
    def key(self) -> Hashable:
        return self.spot.node, self.holds


class Gaps:
    def __init__(self) -> None:
        #: The step in which each gauge was first seen, and its count there.
        self._first: dict[Hashable, tuple[int, int]] = {}
        #: What each has gained in a followed step.
        self._rates: dict[Hashable, float] = {}
        #: The keys of the branches that some step has taken.
        self.taken = set[Hashable]()

    def measure(self, spots: Sequence[Spot], step: int) -> None:
        """``spots`` are those of the running loops, here in a step that is followed."""
        branches = _branches([*spots, *spots_after(spots, ())])
        for gauge in (gauge for each in branches for gauge in each.when.gauges):
            first, count = self._first.setdefault(gauge.place, (step, gauge.now))
            self._rates[gauge.place] = (gauge.now - count) / max(step - first, 1)

    def see_taken(self, spots: Sequence[Spot]) -> None:
        for each in _branches(spots):
            is_periodic = any(gauge.is_periodic for gauge in each.when.gauges)
            if each.when.holds or (each.when.holds is None and not is_periodic):
                self.taken.add(each.key)

    def ahead(
        self, spots: Sequence[Spot], rests: Sequence[Rest], raised: Collection[Tally]
    ) -> Iterator[tuple[Hashable, Uncounted]]:
        """Yield what is missed if the loops are cut short now. The ``raised`` counts stay right."""
        targets = (e.node.target for e in spots if isinstance(e.node, ast.For))
        right = {*filter(None, map(name_of, targets)), *(each.name for each in raised)}
        reached = acting([*spots, *spots_after(spots, right)])
        for each in _branches(reached):
            gauges = (gauge for gauge in each.when.gauges if not gauge.is_periodic)
            times = (self._steps_to(gauge, each.spot.node, rests) for gauge in gauges)
            # The loop's very last step is run, or else is the one that ends it.
            if each.when.holds is False and any(n < rests[-1].steps - 1 for n in times):
                yield each.key, Uncounted("branch", each.spot.source)
        keys = {each.key for each in raised}
        for tally in (each for each in scheduled_in(spots) if each.key not in keys):
            own = {part for each in tally.changes for part in ast.walk(each.node)}
            uses = (node for node, _ in reached if name_of(node) == tally.name and node not in own)
            if any(isinstance(getattr(each, "ctx", None), ast.Load) for each in uses):
                yield tally.key, Uncounted("count", tally.changes[0].source)

    def _steps_to(self, gauge: Gauge, node: ast.AST, rests: Sequence[Rest]) -> float:
        """A count that has not moved may count rounds. One of a later stage is taken for steps."""
        to_go, rate = (gauge.goal or 0) - gauge.now, self._rates.get(gauge.place)
        if rate and rate > 0:
            return to_go / rate
        names = set(map(name_of, ast.walk(getattr(node, "test", node))))
        own = [
            e for e in rests[1:] if isinstance(e.node, ast.For) and name_of(e.node.target) in names
        ]
        if own or any("epoch" in each for each in filter(None, names)):
            return to_go * min((each.in_a_round for each in own or rests[1:]), default=1)
        return to_go if rate is None else math.inf


def _branches(spots: Sequence[Spot]) -> Iterator[_Branch]:
    for spot in spots:
        match node := spot.node:
            case ast.If(_, body, orelse):
                # What follows an early return is the other branch.
                has_more = isinstance(body[-1], ast.Return | ast.Continue)
                acts = (
                    not are_harmless(body, spot.place),
                    has_more or not are_harmless(orelse, spot.place),
                )
            case ast.IfExp():
                acts = (True, True)
            case _:
                continue
        for holds in (each for each, it_acts in zip((True, False), acts, strict=True) if it_acts):
            yield _Branch(spot, holds, spot.place.where(node.test, holds).when)
