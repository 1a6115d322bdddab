"""``out-of-memory``, and budgets of memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.budget import Budget
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Estimate, Growth, Holder, RankEstimate, Uncounted
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import name_ranks, one_line

USE_NAMES = {"optimizer": "optimizer state", "communication": "communication buffers"}
_HOLDERS = 3
_ADVICE = {
    "set-up": "Build the model on the meta device, shard it, and then call to_empty().",
    "load": "Load on the CPU, or with torch.distributed.checkpoint, which reads only shards.",
    "save": "Move each tensor to the host once it is gathered, or save shards.",
    "evaluation": "Evaluate on smaller batches, and keep no outputs on the GPU.",
    "between steps": "Keep less on the GPU between steps.",
}
_ADVICE_IN_A_STEP = "Shard over more ranks, checkpoint activations, or take a smaller batch."


@dataclass(frozen=True, slots=True)
class OutOfMemory(Problem):
    estimate: Estimate
    kind: RankEstimate
    source: str | None

    code = "out-of-memory"

    def finding(self) -> Finding:
        estimate, kind, peak = self.estimate, self.kind, self.kind.peak
        at = f" at {peak.source}" if peak.source else ""
        lines = [
            f"an estimated {format_bytes(kind.needed_bytes)} {peak.when} does not fit the "
            f"{format_bytes(estimate.capacity_bytes)} of {estimate.hardware}, on "
            f"{name_ranks(kind.ranks)}",
            f"  {format_bytes(kind.peak_bytes)} is live{at}: {uses_line(kind)}",
            *holder_lines(kind.holders[:_HOLDERS]),
            f"  {_ADVICE.get(peak.phase, _ADVICE_IN_A_STEP)}",
        ]
        source = peak.source or next((e.source for e in kind.holders if e.source), self.source)
        return Finding.of(self.code, "\n".join(lines), ranks=kind.ranks, source=source)


@dataclass(frozen=True, slots=True)
class RunsOut(Problem):
    growth: Growth
    ranks: tuple[int, ...]
    hardware: str

    code = "out-of-memory"

    def finding(self) -> Finding:
        size, step, source = self.growth.bytes_a_step, self.growth.full_at, self.growth.source
        message = (
            f"memory grows by {format_bytes(size)} a step, and runs out on {self.hardware} at "
            f"about step {step:,}\n  Most of it is made at {source}. "
        )
        if last := self.growth.last_step:
            message += f"The job has about {last:,} steps."
        else:
            message += "The job's length is not known, so it may end before that."
        finding = Finding.of(self.code, message, ranks=self.ranks, source=source)
        return (
            finding if self.growth.is_sure else msgspec.structs.replace(finding, severity="warning")
        )


@dataclass(frozen=True, slots=True)
class MayNotFit(Problem):
    estimate: Estimate
    why: Uncounted

    code = "out-of-memory"

    def finding(self) -> Finding:
        estimate, why = self.estimate, self.why
        message = (
            f"an estimated {format_bytes(why.needed_bytes or 0)} in later training does not fit "
            f"the {format_bytes(estimate.capacity_bytes)} of {estimate.hardware}\n"
            f"  The real job may need less, since {why.reason}.\n  {why.advice}"
        )
        finding = Finding.of(self.code, message, source=why.source)
        return msgspec.structs.replace(finding, severity="warning")


@dataclass(frozen=True, slots=True)
class HostOutOfMemory(Problem):
    estimate: Estimate
    source: str | None

    code = "out-of-memory"

    def finding(self) -> Finding:
        estimate, kind = self.estimate, max(self.estimate.ranks, key=lambda each: each.host_bytes)
        peak = kind.host_peak or kind.peak
        message = (
            f"an estimated {format_bytes(estimate.host_bytes)} does not fit the "
            f"{format_bytes(estimate.host_capacity_bytes or 0)} of a host of {estimate.hardware}\n"
            f"  One rank holds {format_bytes(kind.host_bytes)} there {peak.when}, and the ranks of "
            "a host share its memory.\n"
            "  Build the model on the meta device, offload less, or use more hosts."
        )
        return Finding.of(self.code, message, ranks=kind.ranks, source=peak.source or self.source)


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
    uses = (each for each in kind.uses.items() if each[1] * 1000 > kind.peak_bytes)
    return ", ".join(f"{USE_NAMES.get(use, use)} {format_bytes(n)}" for use, n in uses)


def holder_lines(holders: Sequence[Holder]) -> Iterator[str]:
    for each in holders:
        unknown = "made before the step" if each.use in ("activations", "other") else ""
        where = format_place(each.module, each.source) or unknown
        yield one_line(f"  {format_bytes(each.bytes):>11}  {each.use:<13}  {where}".rstrip())
