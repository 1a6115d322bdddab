"""``not-compared``: why ``verify`` could not tell, and how to mend that."""

from meshtrace.ir import Finding
from meshtrace.ir.words import plural
from meshtrace.reports.wording.base import word
from meshtrace.reports.wording.numbers import name_of
from meshtrace.reports.wording.ranks import what_happened
from meshtrace.tracing.verifying.outcomes import (
    NoReference,
    NotFinite,
    OtherSteps,
    OtherWeights,
    RowsOfOutput,
)
from meshtrace.worker.verifying.samples import OtherInputs

_SAME_START = "Build the whole model from one seed and then shard it, or load a checkpoint."
_SAME_DATA = (
    "Draw one global batch that does not depend on the number of ranks, and give each rank its "
    "share, as in batch.chunk(world)[rank]."
)
_OTHER_COMMAND = "give a reference command that runs the same in one process"


def _finding(source: str | None, first: str, *lines: str) -> Finding:
    return Finding.of("not-compared", "\n  ".join((first, *lines)), source=source)


@word.register
def not_finite(problem: NotFinite) -> Finding:
    first, *others = problem.quantities
    more = f", like {plural(len(others), 'more tensor')}" if others else ""
    return _finding(
        problem.source,
        f"{name_of(first)} is NaN or infinite on the ranks and in the reference{more}",
        "That would hide any fault. Give the step inputs for which it stays finite.",
    )


@word.register
def other_inputs(problem: OtherInputs) -> Finding:
    slot, (ours, theirs), source = problem.slot, problem.counts, problem.source
    when = f" in step {slot.step}" * problem.is_job
    if slot.kind == "dropout":
        return _finding(
            source,
            f"the model draws random numbers{when}, and the ranks do not draw the reference's",
            "Set dropout, and any other noise, to 0 for this comparison.",
        )
    if slot.kind == "draws":
        return _finding(
            source,
            f"each rank computes with other Python numbers{when}, and the script draws some",
            "Seed random and numpy.random alike on all ranks for this comparison.",
        )
    if slot.kind == "rate":
        return _finding(
            source,
            f"the ranks and the reference have different learning rates{when}",
            f"Keep the rate from depending on the number of ranks, or {_OTHER_COMMAND}.",
        )
    if slot.kind == "weights":
        return _finding(
            source, f"{slot.label} starts otherwise on the ranks than in the reference", _SAME_START
        )
    what = f"different values of {slot.label}" if slot.kind == "input" else "different data"
    sizes = f": {ours:,} numbers against {theirs:,}" * (ours != theirs)
    way = (
        "Or give a reference command with the batch of all ranks together."
        if problem.is_job
        else "Or give reference= the batches of all ranks together."
    )
    return _finding(
        source, f"the ranks together and the reference saw {what}{when}{sizes}", _SAME_DATA, way
    )


@word.register
def other_weights(problem: OtherWeights) -> Finding:
    (name, (ours, theirs)), *others = problem.weights
    more = f", like {plural(len(others), 'more weight')}" if others else ""
    if ours is None or theirs is None:
        side, other = ("ranks", "reference") if theirs is None else ("reference", "ranks")
        first = f"{name} of the {side} starts like no weight of the {other}"
        remedy = f"Both sides must train the same model. {_SAME_START}"
    elif ours != theirs:
        first = f"{name} has the shape {list(ours)} on a rank and {list(theirs)} in the reference"
        remedy = "Only a DTensor tells which part of the whole a rank holds."
    else:
        first, remedy = f"{name} starts otherwise on the ranks than in the reference", _SAME_START
    return _finding(problem.source, first + more, remedy)


@word.register
def other_steps(problem: OtherSteps) -> Finding:
    ours, theirs = problem.steps
    return _finding(
        problem.source,
        f"the ranks took {plural(ours, 'step')} and the reference {theirs}",
        f"They agree as far as both got, which is all that --steps {min(ours, theirs)} asks.",
    )


@word.register
def rows_of_output(problem: RowsOfOutput) -> Finding:
    return _finding(
        problem.source,
        f"each rank returns its own rows of {problem.name}, so no one gradient is right",
        "The rows themselves are right. Return the loss, such as their mean, to compare gradients.",
    )


@word.register
def no_reference(problem: NoReference) -> Finding:
    who = "the reference" if problem.is_given else "the same command on one rank"
    remedy = [f"If it needs its peers, {_OTHER_COMMAND}."] * (not problem.is_given)
    if isinstance(cause := problem.cause, str):
        return _finding(problem.source, f"{who} gave nothing to compare with: {cause}", *remedy)
    return _finding(cause.source, "\n".join(what_happened(who, cause.failure)), *remedy)
