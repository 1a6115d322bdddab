"""``not-compared``: why ``verify`` could not tell, and how to mend that."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import plural
from meshtrace.tracing.failures.problems import RanksFailed, what_happened
from meshtrace.verifying.quantities import Quantity, Unpaired
from meshtrace.verifying.samples import (
    Sample,
    SampleKey,
    Seen,
    are_made_of_the_same,
    distinct_samples,
    hold_the_same,
    numbers_in,
)
from meshtrace.verifying.wrong_numbers import name_of

_SAME_START = "Build the whole model from one seed and then shard it, or load a checkpoint."
_SAME_DATA = (
    "Draw one global batch that does not depend on the number of ranks, and give each rank its "
    "share, as in batch.chunk(world)[rank]."
)
_OTHER_COMMAND = "give a reference command that runs the same in one process"


def _not_compared(source: str | None, first: str, *lines: str) -> Finding:
    return Finding.of("not-compared", "\n  ".join((first, *lines)), source=source)


@dataclass(frozen=True, slots=True)
class NotFinite(Problem):
    """Both sides have NaN, so that their being equal shows nothing."""

    quantities: tuple[Quantity, ...]
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        first, *others = self.quantities
        more = f" (and {plural(len(others), 'more tensor')})" if others else ""
        return _not_compared(
            self.source,
            f"{name_of(first)} is NaN or infinite on the ranks and in the reference{more}",
            "That would hide any fault. Give the step inputs for which it stays finite.",
        )


@dataclass(frozen=True, slots=True)
class OtherWeights(Problem):
    weights: Sequence[Unpaired]
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        (name, (ours, theirs)), *others = self.weights
        more = f" (and {plural(len(others), 'more weight')})" if others else ""
        if ours is None or theirs is None:
            side, other = ("ranks", "reference") if theirs is None else ("reference", "ranks")
            first = f"{name} of the {side} starts like no weight of the {other}"
            remedy = f"Both sides must train the same model. {_SAME_START}"
        elif ours != theirs:
            first = (
                f"{name} has the shape {list(ours)} on a rank and {list(theirs)} in the reference"
            )
            remedy = f"The ranks' values are no pieces of the reference's. {_SAME_START}"
        else:
            first, remedy = (
                f"{name} starts otherwise on the ranks than in the reference",
                _SAME_START,
            )
        return _not_compared(self.source, first + more, remedy)


@dataclass(frozen=True, slots=True)
class FreedWeights(Problem):
    """An optimizer holds weights that have no memory and no gradient when it takes its step."""

    shapes: Sequence[tuple[int, ...]]
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        first, *others = self.shapes
        more = f", and {len(others)} more" if others else ""
        return _not_compared(
            self.source,
            f"the optimizer holds a weight of shape {list(first)} whose memory was freed{more}",
            "Such a weight is never trained. FSDP leaves gathered copies in the model after "
            "a forward: make the optimizer before any forward, or call reshard() first.",
        )


@dataclass(frozen=True, slots=True)
class NoGradients(Problem):
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        return _not_compared(
            self.source,
            "no weight of the optimizer has a gradient, on the ranks or in the reference",
            "So nothing is trained. Make the optimizer after the model is sharded or moved, and "
            "clear the gradients before the backward, not after it.",
        )


@dataclass(frozen=True, slots=True)
class OtherSteps(Problem):
    """The ranks and the reference agree as far as both got."""

    steps: tuple[int, int]
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        ours, theirs = self.steps
        return _not_compared(
            self.source,
            f"the ranks took {plural(ours, 'step')} and the reference {theirs}",
            f"They agree as far as both got, which is all that --steps {min(ours, theirs)} asks.",
        )


@dataclass(frozen=True, slots=True)
class RowsOfOutput(Problem):
    """Each rank starts its backward from its own rows, so no one gradient is the right one."""

    name: str
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        return _not_compared(
            self.source,
            f"each rank returns its own rows of {self.name}, so no one gradient is right",
            "The rows themselves are right. Return the loss, such as their mean, to compare "
            "gradients.",
        )


@dataclass(frozen=True, slots=True)
class NoReference(Problem):
    """A job's reference cannot run, and its ranks can."""

    cause: RanksFailed | str
    is_given: bool
    source: str | None

    code = "not-compared"

    def finding(self) -> Finding:
        who = "the reference" if self.is_given else "the same command on one rank"
        remedy = [f"If it needs its peers, {_OTHER_COMMAND}."] * (not self.is_given)
        if isinstance(cause := self.cause, str):
            return _not_compared(
                self.source, f"{who} gave nothing to compare with: {cause}", *remedy
            )
        return _not_compared(cause.source, "\n".join(what_happened(who, cause.failure)), *remedy)


@dataclass(frozen=True, slots=True)
class OtherInputs(Problem):
    slot: SampleKey
    #: How many distinct numbers the ranks together, and the reference, had there.
    counts: tuple[int, int]
    source: str | None
    is_job: bool

    code = "not-compared"

    def finding(self) -> Finding:
        slot, (ours, theirs), source = self.slot, self.counts, self.source
        when = f" in step {slot.step}" * self.is_job
        if slot.kind == "dropout":
            return _not_compared(
                source,
                f"the model draws random numbers{when}, and the ranks do not draw the reference's",
                "Set dropout, and any other noise, to 0 for this comparison.",
            )
        if slot.kind == "draws":
            return _not_compared(
                source,
                f"each rank computes with other Python numbers{when}, and the script draws some",
                "Seed random and numpy.random alike on all ranks for this comparison.",
            )
        if slot.kind == "rate":
            return _not_compared(
                source,
                f"the ranks and the reference have different learning rates{when}",
                f"Keep the rate from depending on the number of ranks, or {_OTHER_COMMAND}.",
            )
        if slot.kind == "weights":
            return _not_compared(
                source,
                f"{slot.label} starts otherwise on the ranks than in the reference",
                _SAME_START,
            )
        what = f"different values of {slot.label}" if slot.kind == "input" else "different data"
        sizes = f": {ours:,} numbers against {theirs:,}" * (ours != theirs)
        way = (
            "Or give a reference command with the batch of all ranks together."
            if self.is_job
            else "Or give reference= the batches of all ranks together."
        )
        return _not_compared(
            source, f"the ranks together and the reference saw {what}{when}{sizes}", _SAME_DATA, way
        )


def other_inputs(ranks: Seen, reference: Seen, step: int, *, is_job: bool) -> OtherInputs | None:
    """Return the first thing, up to this step, that would make even a right job differ."""
    for slot in sorted((slot for slot in {**reference, **ranks} if slot.step <= step), key=_order):
        if slot.kind in ("output", "gathered"):
            continue
        ours, theirs = ranks.get(slot, ()), reference.get(slot, ())
        if slot.kind == "data" and not (ours and theirs):
            # Another script may hand the same data to other functions.
            ours, theirs = (_data_of(seen, slot.step) for seen in (ranks, reference))
            if any(each in ranks for each in reference if each[:2] == slot[:2]):
                continue
        if slot.kind == "draws":  # A factor that all ranks share may be the very fault.
            differs = len(distinct_samples(ours)) > len(distinct_samples(theirs)) > 0
        else:
            differs = bool(ours and theirs) and not hold_the_same(ours, theirs)
            differs = differs and not are_made_of_the_same(ours, theirs)
        if differs or slot.kind == "dropout":
            counts = (numbers_in(distinct_samples(ours)), numbers_in(distinct_samples(theirs)))
            return OtherInputs(slot, counts, (ours or theirs)[0].source, is_job)
    return None


def _order(slot: SampleKey) -> tuple[int, bool, bool]:
    return slot.step, slot.kind == "rate", slot.kind in ("dropout", "draws")


def _data_of(seen: Seen, step: int) -> list[Sample]:
    return [each for slot in seen if slot[:2] == (step, "data") for each in seen[slot]]
