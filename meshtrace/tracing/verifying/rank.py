"""What the reference's process and each rank do for ``verify``."""

import pickle
from typing import Any

import msgspec
import torch

from meshtrace._compat.version import format_version, torch_version
from meshtrace.ir.journal import Journal
from meshtrace.tracing.capture.recorder import Recorder
from meshtrace.tracing.capture.sites import clean_name
from meshtrace.tracing.gloo_rank import gloo_mesh
from meshtrace.tracing.loading import loaded
from meshtrace.tracing.processes.supervision import Report
from meshtrace.tracing.program import Program
from meshtrace.tracing.step import Step, named_leaves, output_leaves, run_backward, seed
from meshtrace.tracing.user_code import source_name
from meshtrace.tracing.verifying.compare import compare, plain, varied_gradient
from meshtrace.tracing.verifying.results import Comparison, Difference

GRADIENT = "the gradient of "


def _differentiable(step: Step) -> dict[str, torch.Tensor]:
    """Inputs, parameters and captured tensors that take a gradient, by name."""
    named = [leaf for name, value in step.named_arguments() for leaf in named_leaves(name, value)]
    for prefix, root in step.modules().items():
        named += [(clean_name(name), weight) for name, weight in root.named_parameters(prefix)]
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in (*named, *step.reachable()):
        if torch.is_tensor(value) and (
            value.requires_grad or isinstance(value, torch.nn.Parameter)
        ):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def _results(step: Step, program: Program, backend: str | None, varied: bool) -> dict[str, Any]:
    """Run the step. With no backend, even the program's own torch.compile calls run eagerly."""
    step.require_values()
    watched = _differentiable(step)
    for tensor in watched.values():
        if not tensor.is_leaf:
            tensor.retain_grad()
    run = step.compiled(program, backend)
    stance = {"force_backend": backend} if backend and program.compile == "manual" else {}
    seed()
    with torch.compiler.set_stance("default" if backend else "force_eager", **stance):
        outputs = run()
        if program.backward and program.compile != "export":
            run_backward(outputs, varied_gradient if varied else torch.ones_like)
    results = dict(output_leaves(outputs))
    if program.compile != "export":
        # FSDP swaps its parameters while it runs, and may not have swapped them all back.
        now = _differentiable(step)
        for name, tensor in watched.items():
            gradient = now.get(name, tensor).grad if tensor.grad is None else tensor.grad
            results[GRADIENT + name] = gradient
            if not program.backward and isinstance(tensor, torch.nn.Parameter):
                results[f"{name} after the step"] = now.get(name, tensor)  # for an optimizer
    return results


def run_reference(report: Report, rank: int, timeout: float, name: str, varied: bool) -> bytes:
    program: Program = loaded[name]
    with gloo_mesh(dict.fromkeys(program.mesh, 1), rank, timeout) as mesh:
        report("running the reference")
        step = (
            Step.build(program.reference) if program.reference else Step.build(program.build, mesh)
        )
        values = {
            name: plain(value) for name, value in _results(step, program, None, varied).items()
        }
    return pickle.dumps(
        {name: value for name, value in values.items() if value is not NotImplemented}
    )


def _pair(results: dict[str, Any], reference: dict[str, Any]) -> dict[str, str]:
    """Our name for each of the reference's. Gradients left over on both sides pair by order."""
    pairs = {name: name for name in reference if name in results}
    theirs, ours = (
        [name for name in side if name not in pairs and name.startswith(GRADIENT)]
        for side in (reference, results)
    )
    return pairs | (dict(zip(theirs, ours, strict=True)) if len(theirs) == len(ours) else {})


def compare_rank(
    report: Report,
    rank: int,
    timeout: float,
    name: str,
    backend: str,
    varied: bool,
    packed_reference: bytes,
    tolerance: tuple[float | None, float | None],
) -> bytes:
    program: Program = loaded[name]
    with gloo_mesh(program.mesh, rank, timeout) as mesh:
        recorder = Recorder(mesh, source_name(program.file, program.line), Journal(report))
        report("building")
        step = Step.build(program.build, mesh)
        recorder.sites.name_modules(step.modules())
        report(f"running under {backend}")
        with recorder.recording():
            results = _results(step, program, None if backend == "eager" else backend, varied)

        report("comparing")
        reference = pickle.loads(packed_reference)
        rtol = program.rtol if tolerance[0] is None else tolerance[0]
        atol = program.atol if tolerance[1] is None else tolerance[1]
        pairs = {
            theirs: ours
            for theirs, ours in _pair(results, reference).items()
            # A pipeline stage returns nothing; a missing gradient, though, is a wrong one.
            if results[ours] is not None or reference[theirs] is None or ours.startswith(GRADIENT)
        }
        with torch.no_grad():
            found = {
                t: compare(results[o], reference[t], rtol, atol, mixed=recorder.mixed_precision)
                for t, o in pairs.items()
            }
    for ours, value in results.items():
        if ours not in pairs.values() and torch.is_tensor(value):
            found[ours] = Difference(None, "present", "no tensor of this name")
    return msgspec.json.encode(
        Comparison(
            format_version(torch_version()),
            compared=[name for name in pairs if reference[name] is not None],
            absent=[
                name for name, value in reference.items() if name not in pairs and value is not None
            ],
            has_backward=program.backward
            and any(
                name.startswith(GRADIENT) and value is not None for name, value in results.items()
            ),
            differences={name: each for name, each in found.items() if each is not None},
        )
    )
