"""Whether the ranks' memory fits the hardware and the budgets."""

import math
from collections.abc import Iterator, Mapping, Sequence

from meshtrace.estimating.problems import HostOutOfMemory, MemoryOverBudget, OutOfMemory
from meshtrace.ir import Trace
from meshtrace.ir.budget import Budget
from meshtrace.ir.finding import Problem


def check_memory(
    trace: Trace, budgets: Sequence[Budget], reserved: Mapping[int, int]
) -> Iterator[Problem]:
    """Yield what does not fit.

    ``reserved`` is by rank; if it is empty, a saved trace's estimate is used.
    """
    kinds = trace.estimate.ranks if trace.estimate else ()
    for kind in kinds:
        if trace.estimate and kind.needed_bytes > trace.estimate.capacity_bytes:
            yield OutOfMemory(trace.estimate, kind, trace.source)
    if (estimate := trace.estimate) and estimate.host_bytes > (
        estimate.host_capacity_bytes or math.inf
    ):
        yield HostOutOfMemory(estimate, trace.source)
    reserved = reserved or {rank: kind.reserved_bytes for kind in kinds for rank in kind.ranks}
    for budget in budgets:
        over = tuple(rank for rank, size in reserved.items() if not budget.allows(size))
        if over or not reserved:
            yield MemoryOverBudget(budget, max(reserved.values(), default=None), over, trace.source)
