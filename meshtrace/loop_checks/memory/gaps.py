"""Finds what the skipped steps of a loop would do, that none of the steps which are run does.

The real job may then need more memory than any step shows, and later training may need less.
"""

import ast
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from meshtrace._torch import frames
from meshtrace.ir.estimates import Uncounted
from meshtrace.loop_checks.ahead.conditions import Gauge
from meshtrace.loop_checks.ahead.effects import Effects
from meshtrace.loop_checks.ahead.guarded import assigned_by, name_of
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.sizes import keeps_a_tensor, may_rise_and_fall, scales_by
from meshtrace.loop_checks.ahead.spots import spots_after
from meshtrace.loop_checks.ahead.tallies import Tally, scheduled_in
from meshtrace.loop_checks.ahead.turns import Turn, turns_at
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.memory.check import Lag

#: What comes after this share of a loop's steps is its way out, or is run in its last round.
_NEAR_THE_END = 0.98
_OF_A_TRAINER = {"global_step", "global_steps", "current_epoch"}


class Skip(NamedTuple):
    #: The step after which a loop is cut short: as it was run, and in the real job.
    step: int
    real_step: int
    #: That loop, and the steps that it has left once the loops inside have ended.
    loop: Rest
    left: float
    #: All running loops, the innermost first.
    loops: Sequence[Rest]


class Gaps:
    def __init__(self) -> None:
        #: The step in which each gauge was first seen, and its count there.
        self._first: dict[Hashable, tuple[int, int]] = {}
        #: What each has gained in a followed step.
        self._rates: dict[Hashable, float] = {}
        #: By the keys of turns, of counts and of loops: those that were skipped, and were run.
        self._skipped, self._run = dict[Hashable, Lag](), set[Hashable]()

    def measure(self, spots: Sequence[Spot], step: int) -> None:
        """``spots`` are those of the running loops, here in a step that is followed."""
        turns = (each for spot in (*spots, *spots_after(spots, ())) for each in turns_at(spot))
        for gauge in (gauge for each in turns for gauge in each.when.gauges):
            first, count = self._first.setdefault(gauge.place, (step, gauge.now))
            self._rates[gauge.place] = (gauge.now - count) / max(step - first, 1)

    def see_run(self, spots: Sequence[Spot]) -> None:
        self._run.update(each.key for spot in spots for each in turns_at(spot) if each.is_taken)

    def see_skip(self, spots: Sequence[Spot], skip: Skip, counts: Collection[Tally]) -> None:
        """If the loop's length is known, the ``counts`` are raised, and so is its own variable."""
        loops = (each.node for each in spots if isinstance(each.node, ast.For))
        own = {name for each in loops for name in assigned_by(each)}
        names, is_known = {each.name for each in counts}, math.isfinite(skip.left)
        effects = Effects([*spots, *spots_after(spots, own | names if is_known else own)])
        turns = [each for spot in effects.spots for each in turns_at(spot)]
        # The last steps may run a leak's line, and yet show no leak. So it gets a key of its own.
        leaks = (each for spot in filter(keeps_a_tensor, spots) for each in turns_at(spot))
        turns += (each._replace(key=(each.key, "leak")) for each in leaks)
        self._see_turns(turns, skip, () if is_known else _exits(spots))
        keys = {each.key for each in counts}
        for tally in (each for each in scheduled_in(spots) if each.key not in keys):
            if effects.reads(tally.name, tally.value):
                self._note(tally.key, skip, Uncounted("count", tally.changes[0].source))
        behind = _OF_A_TRAINER - own - names if is_known else _OF_A_TRAINER | names
        for spot in (e for e in effects.spots if scales_by(behind, e) or may_rise_and_fall(e)):
            self._note(spot.node, skip, Uncounted("count", spot.source))
        for source in filter(None, (each.hidden_stages for each in skip.loops)):
            self._note(source, skip, Uncounted("branch", source))
        if counts and not is_known:
            self._note(skip.step, skip, Uncounted("length", frames.own_line()))

    def _see_turns(self, turns: Sequence[Turn], skip: Skip, exits: Collection[ast.AST]) -> None:
        for turn in (each for each in turns if each.test.node not in exits):
            times = (self._steps_to(gauge, turn, skip) for gauge in turn.awaited)
            if (steps := min(times, default=math.inf)) < _NEAR_THE_END * skip.left - 1:
                step = skip.real_step + math.ceil(steps) if steps else None
                self._note(turn.key, skip, Uncounted("branch", turn.source, step))

    def _note(self, key: Hashable, skip: Skip, why: Uncounted) -> None:
        self._skipped.setdefault(key, Lag(skip.step + 1, why))

    def _steps_to(self, gauge: Gauge, turn: Turn, skip: Skip) -> float:
        """A count that has not moved may count rounds. One of a later stage is taken for steps."""
        to_go = 0 if gauge.goal is None else gauge.goal - gauge.now
        if (rate := self._rates.get(gauge.place)) and rate > 0:
            return to_go / rate
        names, node = set(map(name_of, ast.walk(turn.test.node))), skip.loop.node
        is_its_own = isinstance(node, ast.For) and name_of(node.target) in names
        if is_its_own or any("epoch" in each for each in filter(None, names)):
            is_inner = skip.loop is skip.loops[0] and len(skip.loops) > 1 and not is_its_own
            whole_rounds = (to_go - 1) * skip.loop.in_a_round if to_go > 1 else 0
            return math.inf if is_inner else whole_rounds + bool(to_go)
        return to_go if rate is None else math.inf

    def lag(self) -> Lag | None:
        """Return the first step that lags, with the cause that tells a user most."""
        lags = sorted(
            (each for key, each in self._skipped.items() if key not in self._run),
            key=lambda each: (each.why.cause == "length", each.step),
        )
        return lags[0]._replace(step=min(each.step for each in lags)) if lags else None


def _exits(spots: Sequence[Spot]) -> set[ast.expr]:
    tests = (node for node, _ in spots if isinstance(node, ast.If))
    return {each.test for each in tests if isinstance(each.body[-1], ast.Break | ast.Return)}
