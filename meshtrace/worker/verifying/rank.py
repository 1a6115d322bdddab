"""What the reference's process and each rank do for ``verify``."""

import pickle
from collections.abc import Mapping

import torch

from meshtrace._torch.version import format_version, torch_version
from meshtrace.capture.sites import clean_name
from meshtrace.worker import worlds
from meshtrace.worker.packing import Packed
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.running import open_session
from meshtrace.worker.session import seated
from meshtrace.worker.step import Step, named_leaves, output_leaves, run_backward, seed
from meshtrace.worker.verifying.compare import compare, plain, random_gradient
from meshtrace.worker.verifying.tasks import (
    CompareRank,
    Comparison,
    Difference,
    Quantity,
    Reference,
    RunReference,
    Tolerance,
)
from meshtrace.worker.workloads import StepWorkload

Results = Mapping[Quantity, object]


def _differentiable(step: Step) -> dict[str, torch.Tensor]:
    """Inputs, parameters and captured tensors that take a gradient, by name."""
    named = [leaf for name, value in step.named_arguments() for leaf in named_leaves(name, value)]
    for prefix, root in step.modules().items():
        named += [(clean_name(name), weight) for name, weight in root.named_parameters(prefix)]
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in (*named, *step.reachable()):
        if isinstance(value, torch.Tensor) and (
            value.requires_grad or isinstance(value, torch.nn.Parameter)
        ):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def _results(
    step: Step, program: StepWorkload, backend: str | None, random_gradients: bool
) -> Results:
    """Run the step. With no backend, even the program's own torch.compile calls run eagerly."""
    step.require_values()
    watched = _differentiable(step)
    for tensor in watched.values():
        if not tensor.is_leaf:
            tensor.retain_grad()
    run = step.compiled(program, backend)
    forced = backend if program.compile == "manual" else None
    seed()
    with torch.compiler.set_stance("default" if backend else "force_eager", force_backend=forced):
        outputs = run()
        if program.backward and program.compile != "export":
            run_backward(outputs, random_gradient if random_gradients else torch.ones_like)
    results = {Quantity("output", name): value for name, value in output_leaves(outputs)}
    if program.compile != "export":
        # FSDP swaps its parameters while it runs, and may not have swapped them all back.
        now = _differentiable(step)
        for name, tensor in watched.items():
            gradient = now.get(name, tensor).grad if tensor.grad is None else tensor.grad
            results[Quantity("gradient", name)] = gradient
            # A step that runs its own backward may have run an optimizer too.
            if not program.backward and isinstance(tensor, torch.nn.Parameter):
                results[Quantity("weight", name)] = now.get(name, tensor)
    return results


@perform.register
def run_reference(task: RunReference, process: Process) -> Reference:
    program = process.find(task.name, StepWorkload)  # type: ignore[type-abstract]
    with seated(task.seat, process) as mesh:
        process.say("running the reference")
        step = (
            Step.build(program.reference) if program.reference else Step.build(program.build, mesh)
        )
        results = _results(step, program, None, task.random_gradients)
        values = {quantity: plain(value) for quantity, value in results.items()}
    return Packed(pickle.dumps({q: v for q, v in values.items() if v is not NotImplemented}))


def _pair(results: Results, reference: Results) -> dict[Quantity, Quantity]:
    """Ours for each of the reference's. Gradients left over on both sides pair by order."""
    pairs = {quantity: quantity for quantity in reference if quantity in results}
    theirs, ours = (
        [quantity for quantity in side if quantity not in pairs and quantity.kind == "gradient"]
        for side in (reference, results)
    )
    pairs |= dict(zip(theirs, ours, strict=True)) if len(theirs) == len(ours) else {}
    # A pipeline stage returns nothing; a missing gradient, though, is a wrong one.
    return {
        their: our
        for their, our in pairs.items()
        if results[our] is not None or reference[their] is None or our.kind == "gradient"
    }


@perform.register
def compare_rank(task: CompareRank, process: Process) -> Comparison:
    program = process.find(task.name, StepWorkload)  # type: ignore[type-abstract]
    backend = None if task.backend == "eager" else task.backend
    with seated(task.seat, process) as mesh:
        session = open_session(worlds.GLOO_VERIFYING, program, mesh, task.seat, process)
        with session.entered():
            with session.building():
                step = Step.build(program.build, mesh)
            session.stream.sites.name_modules(step.modules())
            process.say(f"running under {task.backend}")
            with session.step():
                results = _results(step, program, backend, task.random_gradients)

        process.say("comparing")
        reference = task.reference.unpack()
        tolerance = Tolerance(
            program.rtol if task.tolerance.rtol is None else task.tolerance.rtol,
            program.atol if task.tolerance.atol is None else task.tolerance.atol,
        )
        pairs, mixed = _pair(results, reference), session.stream.notes.mixed_precision
        with torch.no_grad():
            found = {
                theirs: compare(results[ours], reference[theirs], tolerance, mixed=mixed)
                for theirs, ours in pairs.items()
            }
    paired = set(pairs.values())
    for ours, value in results.items():
        if ours not in paired and torch.is_tensor(value):
            found[ours] = Difference("present", "no tensor of this name")
    gradients = [value for quantity, value in results.items() if quantity.kind == "gradient"]
    return Comparison(
        format_version(torch_version()),
        compared=[quantity for quantity in pairs if reference[quantity] is not None],
        absent=[q for q, value in reference.items() if q not in pairs and value is not None],
        has_backward=program.backward and any(value is not None for value in gradients),
        differences={quantity: each for quantity, each in found.items() if each is not None},
    )
