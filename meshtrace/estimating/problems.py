"""``out-of-memory``, and budgets of memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshtrace.ir import Finding
from meshtrace.ir.budget import Budget
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Estimate, Holder, RankEstimate
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import name_ranks, one_line

USE_NAMES = {"optimizer": "optimizer state", "communication": "communication buffers"}


_HOLDERS = 3


@dataclass(frozen=True, slots=True)
class OutOfMemory(Problem):
    estimate: Estimate
    kind: RankEstimate
    source: str | None

    code = "out-of-memory"

    def finding(self) -> Finding:
        estimate, kind = self.estimate, self.kind
        lines = [
            f"an estimated {format_bytes(kind.reserved_bytes)} on {name_ranks(kind.ranks)} does "
            f"not fit the {format_bytes(estimate.capacity_bytes)} of {estimate.hardware}",
            f"  {format_bytes(kind.peak_bytes)} is live in {kind.peak_phase}: {uses_line(kind)}",
            *holder_lines(kind.holders[:_HOLDERS]),
            "  Shard over more ranks, checkpoint activations, or take a smaller batch.",
        ]
        source = next((each.source for each in kind.holders if each.source), self.source)
        return Finding.of(self.code, "\n".join(lines), ranks=kind.ranks, source=source)


@dataclass(frozen=True, slots=True)
class MemoryOverBudget(Problem):
    budget: Budget
    #: None if it was not measured.
    reserved: int | None
    ranks: tuple[int, ...]
    source: str | None

    code = "budget"

    def finding(self) -> Finding:
        if self.reserved is None:
            message = (
                "cannot be checked: memory is measured on fake ranks, and is saved only by "
                "meshtrace estimate -o"
            )
        else:
            message = (
                f"does not hold: an estimated {format_bytes(self.reserved)} is reserved\n"
                "  meshtrace estimate shows what holds it."
            )
        text = f'"{self.budget.text}" {message}'
        return Finding.of(self.code, text, ranks=self.ranks, source=self.source)


def format_place(module: str | None, source: str | None) -> str:
    return " ".join(filter(None, [source, module and f"in {module}"]))


def uses_line(kind: RankEstimate) -> str:
    return ", ".join(f"{USE_NAMES.get(use, use)} {format_bytes(n)}" for use, n in kind.uses.items())


def holder_lines(holders: Sequence[Holder]) -> Iterator[str]:
    for each in holders:
        where = format_place(each.module, each.source) or "made before the step"
        yield one_line(f"  {format_bytes(each.bytes):>11}  {each.use:<13}  {where}".rstrip())
