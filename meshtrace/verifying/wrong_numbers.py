"""``wrong-value`` and ``wrong-gradient``."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import name_ranks, plural
from meshtrace.machine.specs import CompilerBackend
from meshtrace.verifying.quantities import Difference, Quantity
from meshtrace.verifying.samples import Seen, hold_the_same

_MAX_ROWS = 4
_NAMES = {
    "output": "{}",
    "gradient": "the gradient of {}",
    "master gradient": "the gradient of {}",
    "weight": "{} after the step",
    "buffer": "the buffer {}",
    "scratch": "{} after the step",
}


def name_of(quantity: Quantity) -> str:
    if quantity.step and not quantity.kind.endswith("gradient"):
        kind = "tensor" if quantity.kind == "scratch" else quantity.kind
        return f"the {kind} {quantity.name} after step {quantity.step}"
    when = f" at optimizer step {quantity.step}" if quantity.step else ""
    return _NAMES[quantity.kind].format(quantity.name) + when


class Suspects(NamedTuple):
    """Lines of a job that may be behind a wrong gradient."""

    #: An all_gather whose result meets the loss, and has no backward.
    gather: str | None = None
    #: A function to which the ranks give other labels or masks than the reference does.
    layout: str | None = None

    @classmethod
    def of(cls, ranks: Seen, reference: Seen, step: int) -> "Suspects":
        slots = [slot for slot in ranks if slot.step == step]
        shared = (slot for slot in slots if slot.kind == "data" and slot in reference)
        other = (slot for slot in shared if not hold_the_same(ranks[slot], reference[slot]))
        return cls(
            next((str(slot.label) for slot in slots if slot.kind == "gathered"), None),
            next((ranks[slot][0].source for slot in other), None),
        )


def _extent(difference: Difference) -> str:
    tolerance = f"rtol {difference.tolerance.rtol:g}, atol {difference.tolerance.atol:.2g}"
    rounding = "; near enough to be 16-bit rounding, for which raise rtol and atol"
    share = f"{difference.wrong:,} of {difference.total:,} values ({tolerance})"
    return share + rounding * difference.may_be_rounding


def _overall(difference: Difference) -> list[str]:
    if difference.factor is not None:
        return [f"    as a whole it is {difference.factor:g} times the reference's"]
    return [f"    as a whole it is {difference.error:.0%} off"] if difference.error else []


def _blame(problem: "WrongNumbers") -> str:
    if problem.is_job and (problem.backend == "eager" or problem.when_eager == "wrong"):
        same = "Both sides started from the same weights and saw the same data"
        if problem.batch_norm is not None:
            return (
                f"{same}, but {problem.batch_norm} normalises each rank's batch by itself. "
                "SyncBatchNorm would take the whole batch."
            )
        if problem.quantity.kind != "gradient":
            return f"{same}, and their gradients agree so far, so the fault is in the update."
        return (
            f"{same}. Look at how the ranks scale their loss, and reduce and clip their gradients."
        )
    if problem.backend == "eager":
        return "This was the eager distributed run, so the fault is in the sharding."
    if isinstance(problem.when_eager, Problem):
        code = problem.when_eager.code
        return f"The eager distributed run fails ({code}), so it cannot tell."
    if problem.when_eager == "wrong":
        return "The eager distributed run is wrong too, so the fault is in the sharding."
    return (
        f"The eager distributed run is right, so the fault is the compiler's ({problem.backend})."
    )


@dataclass(frozen=True, slots=True)
class WrongNumbers(Problem):
    quantity: Quantity
    by_rank: Mapping[int, Difference]
    backend: CompilerBackend
    #: How it is without the compiler, or what kept that run from telling.
    when_eager: Literal["right", "wrong"] | Problem
    source: str | None
    #: Whether it takes random output gradients to show.
    random_gradients: bool = False
    #: Further wrong quantities, for which there is no room.
    others: tuple[Quantity, ...] = ()
    is_job: bool = False
    #: A module that takes statistics over its own rank's batch.
    batch_norm: str | None = None
    suspects: Suspects | None = None

    @property
    def code(self) -> str:
        return "wrong-gradient" if self.quantity.kind.endswith("gradient") else "wrong-value"

    def finding(self) -> Finding:
        alike: dict[Difference, list[int]] = defaultdict(list)
        for rank, difference in self.by_rank.items():
            alike[difference].append(rank)
        lines = [f"{name_of(self.quantity)} is wrong on {name_ranks(sorted(self.by_rank))}"]
        for row, each in enumerate(sorted(alike, key=lambda each: each.index or ())[:_MAX_ROWS]):
            where = "" if each.index is None else f"at {list(each.index)} "
            values = f"it is {each.got or 'missing'}; the reference has {each.expected}"
            lines.append(f"  {name_ranks(alike[each])}: {where}{values}")
            if row == 0 and each.index is not None:
                lines += [f"    wrong there: {_extent(each)}", *_overall(each)]
        if self.random_gradients:
            lines.append("  It is right for all-ones output gradients, and wrong for random ones.")
        if not all(each.may_be_rounding for each in alike):
            lines.append(f"  {_blame(self)}")
        gather, layout = self.suspects or (None, None)
        if gather:
            lines.append(
                f"  What is gathered at {gather} passes no gradient back to the other ranks. "
                "Use an all_gather that has a backward."
            )
        if layout:
            lines.append(f"  The labels or masks at {layout} depend on the ranks; check them too.")
        if others := self.others:
            more = plural(len(others), "more tensor")
            lines.append(f"  {more} wrong, starting with {name_of(others[0])}.")
        return Finding.of(self.code, "\n".join(lines), ranks=self.by_rank, source=self.source)
