"""``out-of-memory``, and budgets of memory."""

from meshtrace.graph_checks.memory import MemoryOverBudget, OutOfMemory
from meshtrace.ir import Finding
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.words import name_ranks
from meshtrace.reports.estimate_text import holder_lines, uses_line
from meshtrace.reports.wording.base import word

_HOLDERS = 3


@word.register
def out_of_memory(problem: OutOfMemory) -> Finding:
    estimate, kind = problem.estimate, problem.kind
    lines = [
        f"an estimated {format_bytes(kind.reserved_bytes)} on {name_ranks(kind.ranks)} does not "
        f"fit the {format_bytes(estimate.capacity_bytes)} of {estimate.hardware}",
        f"  {format_bytes(kind.peak_bytes)} is live in {kind.peak_phase}: {uses_line(kind)}",
        *holder_lines(kind.holders[:_HOLDERS]),
        "  Shard over more ranks, checkpoint activations, or take a smaller batch.",
    ]
    source = next((each.source for each in kind.holders if each.source), problem.source)
    return Finding.of("out-of-memory", "\n".join(lines), ranks=kind.ranks, source=source)


@word.register
def over_budget(problem: MemoryOverBudget) -> Finding:
    if problem.reserved is None:
        message = (
            "cannot be checked: memory is measured on fake ranks, and is saved only by "
            "meshtrace estimate -o"
        )
    else:
        message = (
            f"does not hold: an estimated {format_bytes(problem.reserved)} is reserved\n"
            "  meshtrace estimate shows what holds it."
        )
    text = f'"{problem.budget.text}" {message}'
    return Finding.of("budget", text, ranks=problem.ranks, source=problem.source)
