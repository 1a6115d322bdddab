"""Whether the ranks' memory fits the hardware and the budgets."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from meshtrace.estimating.problems import (
    HostOutOfMemory,
    MayNotFit,
    MemoryOverBudget,
    OutOfMemory,
    RunsOut,
)
from meshtrace.ir import Trace
from meshtrace.ir.budget import Budget
from meshtrace.ir.estimates import RankEstimate, fullest
from meshtrace.ir.finding import Problem


def check_memory(
    trace: Trace,
    budgets: Sequence[Budget],
    reserved: Mapping[int, int],
    may_grow: Callable[[str | None], bool],
) -> Iterator[Problem]:
    """Yield what does not fit.

    ``reserved`` is by rank; if it is empty, a saved trace's estimate is used.
    """
    kinds = trace.estimate.ranks if trace.estimate else ()
    if estimate := trace.estimate:
        growing = {e.ranks: e.growth for e in kinds if e.growth and not may_grow(e.growth.source)}
        for ranks in sorted(growing, key=lambda each: growing[each].full_at)[:1]:
            yield RunsOut(growing[ranks], ranks, estimate.hardware)
        causes: dict[object, list[RankEstimate]] = defaultdict(list)
        for kind in kinds:
            if kind.needed_bytes > estimate.capacity_bytes and kind.ranks not in growing:
                causes[kind.peak.phase, kind.peak.source].append(kind)
        for alike in causes.values():
            worst = fullest(alike)
            ranks = tuple(sorted(rank for each in alike for rank in each.ranks))
            yield OutOfMemory(estimate, msgspec.structs.replace(worst, ranks=ranks), trace.source)
        why = estimate.uncounted
        if why and not causes and (why.needed_bytes or 0) > estimate.capacity_bytes:
            yield MayNotFit(estimate, why)
        if estimate.host_bytes > (estimate.host_capacity_bytes or math.inf):
            yield HostOutOfMemory(estimate, trace.source)
    reserved = reserved or {rank: kind.reserved_bytes for kind in kinds for rank in kind.ranks}
    for budget in budgets:
        over = tuple(rank for rank, size in reserved.items() if not budget.allows(size))
        if over or not reserved:
            yield MemoryOverBudget(budget, max(reserved.values(), default=None), over, trace.source)
