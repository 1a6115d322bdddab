"""The step at which memory that grows fills the GPU."""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from meshtrace.ir.estimates import Estimate, Growth, RankEstimate
from meshtrace.loop_checks.memory.check import Pile, Piles
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.results import Run


def with_growth(estimate: Estimate, run: Run, may_grow: Callable[[str | None], bool]) -> Estimate:
    """``may_grow`` tells whether the policies allow the pile of a line."""
    reports, followed = run.reports(Piles), run.reports(Followed)

    def growth_of(kind: RankEstimate, rank: int) -> Growth | None:
        own, later = reports[rank], followed.get(rank)
        piles = [
            each
            for each in own.piles
            if (each.limit or not (each.stopped_at or each.is_hidden)) and not may_grow(each.source)
        ]
        done = later.updates if later else run.results[rank].steps
        steps = _full_at(kind, estimate.capacity_bytes, piles, done)
        stretches = [each.timed(estimate.step_seconds) for each in own.stretches(later)]
        last = stretches[-1].last
        for each in stretches:
            if steps and each.pace and steps <= each.end:
                step = round(each.before + max(steps - each.start, 1) / each.pace)
                size = round(each.pace * sum(pile.bytes_a_step for pile in piles))
                is_sure = each.last < math.inf or step <= each.at_least
                known = round(last) if last < math.inf else None
                return Growth(size, step, piles[0].source, known, is_sure)
        return None

    kinds = []
    for kind in estimate.ranks:
        found = filter(None, (growth_of(kind, rank) for rank in reports if rank in kind.ranks))
        first = min(found, key=lambda each: each.full_at, default=None)
        kinds.append(msgspec.structs.replace(kind, growth=first))
    return msgspec.structs.replace(estimate, ranks=tuple(kinds))


def _full_at(kind: RankEstimate, capacity: int, piles: Sequence[Pile], done: int) -> int | None:
    """Return None if the GPU is never full, or is full even without the piles."""
    # The allocator gives back its cache before it fails. If it has failed, the rest is fragments.
    fragments = kind.reserved_bytes - kind.peak_bytes if kind.needed_bytes > capacity else 0
    limit = capacity - kind.outside_bytes - fragments
    before = [each for each in kind.peaks if each.phase in ("set-up", "load")]
    # Each peak of the loop holds the piles as they were in its own step, and may hold a copy too.
    copied = [*piles, *(each for each in piles if each.is_copied)]
    bases = (e.bytes - _size(copied, e.step or done) for e in kind.peaks if e not in before)
    # What grows may itself be weights, or an optimizer's state.
    lasting = kind.uses.get("weights", 0) + kind.uses.get("optimizer", 0)
    lasting = min(lasting, kind.peak_bytes - _size(piles, done))
    room = limit - max((lasting, *bases))
    if room < 0 or any(each.bytes > limit for each in before):
        return None
    steps = (_steps_to_fill(room, piles), _steps_to_fill(limit - lasting, copied))
    return min(filter(None, steps), default=None)


def _size(piles: Sequence[Pile], step: int) -> int:
    return sum(min(step * each.bytes_a_step, each.limit or 1 << 62) for each in piles)


def _steps_to_fill(room: int, piles: Sequence[Pile]) -> int | None:
    step = bisect.bisect_right(range(room + 2), room, key=partial(_size, piles))
    return step if _size(piles, step) > room else None
