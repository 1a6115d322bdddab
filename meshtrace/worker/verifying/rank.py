"""What the reference's process and each rank do for ``verify``."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import torch

from meshtrace._torch.version import format_version, torch_version
from meshtrace.capture.observers.provenance import Provenance
from meshtrace.ir.journal import Journal
from meshtrace.worker import worlds
from meshtrace.worker.loading import loaded_on
from meshtrace.worker.packing import Packed
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.running import open_session
from meshtrace.worker.session import Session, seated
from meshtrace.worker.step import Step
from meshtrace.worker.verifying.compare import Expected, compare, shows_nothing
from meshtrace.worker.verifying.inputs import Inputs, sample
from meshtrace.worker.verifying.noise import with_movement
from meshtrace.worker.verifying.results import (
    Results,
    differentiable,
    plain,
    plain_tensor,
    run_step,
)
from meshtrace.worker.verifying.rounding import OtherRounding
from meshtrace.worker.verifying.samples import Seen, Slot
from meshtrace.worker.verifying.tasks import (
    CompareRank,
    Comparison,
    Difference,
    Quantity,
    Reference,
    RunReference,
    SampleRank,
    Tolerance,
)
from meshtrace.worker.workloads import StepWorkload

_Reference = Mapping[Quantity, Expected]
_STATE = ("weight", "buffer")


@perform.register
def run_reference(task: RunReference, process: Process) -> Reference:
    program = loaded_on(task.seat, process, task.name, StepWorkload)  # type: ignore[type-abstract]
    with seated(task.seat, process) as mesh:
        session = Session(replace(worlds.gloo_verifying(program), observers=()), mesh, Journal())
        with session.entered():
            with session.building():
                builder, given = (
                    (program.reference, ()) if program.reference else (program.build, (mesh,))
                )
                step = Step.build(builder, *given)
            process.say("running the reference")
            rounding = OtherRounding(task.rounding_seed)
            rounding.spare(differentiable(step).values())
            with rounding if task.earlier else nullcontext():
                results = run_step(
                    step, program, None, random_gradients=task.random_gradients, is_reference=True
                )
        reference = {
            quantity: Expected(
                value,
                plain_tensor(results.before[quantity]) if results.has_changed(quantity) else None,
            )
            for quantity, each in results.values.items()
            if (value := plain(each)) is not NotImplemented
        }
        if task.earlier:
            earlier = cast(_Reference, task.earlier.unpack())
            inputs = map(plain_tensor, step.tensors().values())
            reference = with_movement(earlier, reference, inputs, rounding.epsilon)
    return Packed(pickle.dumps(reference))


def _pair(results: Results, reference: _Reference) -> dict[Quantity, Quantity]:
    """Ours for each of the reference's. Those of a kind left over on both sides pair by order."""
    pairs = {quantity: quantity for quantity in reference if quantity in results.values}
    left: dict[object, tuple[list[Quantity], list[Quantity]]] = defaultdict(lambda: ([], []))
    for side, quantities in enumerate((reference, results.values)):
        for each in quantities:
            if each not in pairs and each.kind != "output":
                left[each.kind, each.step][side].append(each)
    for theirs, ours in left.values():
        pairs |= dict(zip(theirs, ours, strict=True)) if len(theirs) == len(ours) else {}
    # A pipeline stage returns nothing; a missing gradient, though, is a wrong one.
    return {
        their: our
        for their, our in pairs.items()
        if results.values[our] is not None or reference[their].value is None or our.kind != "output"
    }


@perform.register
def compare_rank(task: CompareRank, process: Process) -> Comparison:
    program = loaded_on(task.seat, process, task.name, StepWorkload)  # type: ignore[type-abstract]
    backend = None if task.backend == "eager" else task.backend
    with seated(task.seat, process) as mesh:
        session = open_session(worlds.gloo_verifying(program), program, mesh, task.seat, process)
        with session.entered():
            with session.building():
                step = Step.build(program.build, mesh)
            session.stream.sites.name_step(step.modules(), step.parameters())
            process.say(f"running under {task.backend}")
            with session.step():
                results = run_step(
                    step,
                    program,
                    backend,
                    random_gradients=task.random_gradients,
                    is_reference=False,
                )
        process.say("comparing")
        tolerance = Tolerance(
            program.rtol if task.tolerance.rtol is None else task.tolerance.rtol,
            program.atol if task.tolerance.atol is None else task.tolerance.atol,
        )
        reference = cast(_Reference, task.reference.unpack())
        with torch.no_grad():
            return _compare_all(program, results, reference, tolerance, session)


@perform.register
def sample_rank(task: SampleRank, process: Process) -> Seen:
    program = loaded_on(task.seat, process, task.name, StepWorkload)  # type: ignore[type-abstract]
    with seated(task.seat, process) as mesh:
        session = open_session(worlds.gloo_verifying(program), program, mesh, task.seat, process)
        inputs = Inputs(session.capture.observer(Provenance).contents)
        with session.entered():
            with session.building():
                own = program.reference if task.is_reference else None
                step = Step.build(own) if own else Step.build(program.build, mesh)
            inputs.add(step.tensors() | differentiable(step))
            with session.step(), inputs:
                results = run_step(step, program, None, random_gradients=False, is_reference=False)
    outputs = {
        Slot(1, "output", quantity.name): [taken]
        for quantity, value in results.values.items()
        if quantity.kind == "output" and isinstance(value, torch.Tensor | float)
        if (taken := sample(torch.as_tensor(value)))
    }
    return {**inputs.seen, **outputs}


def _master_shapes(values: Mapping[Quantity, object]) -> dict[Quantity, object]:
    return {q: getattr(v, "shape", None) for q, v in values.items() if q.kind == "master gradient"}


def _compare_all(
    program: StepWorkload,
    results: Results,
    reference: _Reference,
    tolerance: Tolerance,
    session: Session,
) -> Comparison:
    def matters(theirs: Quantity, ours: Quantity | None) -> bool:
        """State that neither side changed is only an input. Its effect shows in the rest."""
        if theirs.kind not in _STATE or reference[theirs].before is not None:
            return True
        # A step that runs its own backward may be one in which only the ranks update a weight.
        may_update = theirs.kind == "weight" and not program.backward
        return ours is not None and (may_update or results.has_changed(ours))

    # An optimizer's own copies of the weights can be compared only if they are not sharded by hand.
    wanted = {quantity: each.value for quantity, each in reference.items()}
    if _master_shapes(results.values) != _master_shapes(wanted):
        reference = {q: each for q, each in reference.items() if q.kind != "master gradient"}
        results.values = {q: v for q, v in results.values.items() if q.kind != "master gradient"}
    all_pairs, mixed = _pair(results, reference), session.stream.notes.mixed_precision
    pairs = {theirs: ours for theirs, ours in all_pairs.items() if matters(theirs, ours)}
    found = {
        theirs: compare(results.values[ours], reference[theirs], tolerance, mixed=mixed)
        for theirs, ours in pairs.items()
    }
    paired = set(all_pairs.values())
    for ours, value in results.values.items():
        if ours not in paired and torch.is_tensor(value) and ours.kind not in _STATE:
            found[ours] = Difference("present", "no tensor of this name")
    compared = [quantity for quantity in pairs if reference[quantity].value is not None]
    gradients = [value for each, value in results.values.items() if each.kind == "gradient"]
    return Comparison(
        format_version(torch_version()),
        compared=compared,
        absent=[
            quantity
            for quantity, expected in reference.items()
            if quantity not in all_pairs and expected.value is not None and matters(quantity, None)
        ],
        not_finite=[
            each for each in compared if not found[each] and shows_nothing(reference[each])
        ],
        lineage=session.lineage(),
        has_backward=program.backward and any(value is not None for value in gradients),
        differences={quantity: each for quantity, each in found.items() if each is not None},
    )
