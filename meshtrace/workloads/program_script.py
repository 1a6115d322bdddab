"""The script of a program: make the mesh, call the builder, and run the step that it returns."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.export import ExportedProgram

from meshtrace._torch.c10d import AsyncCollectiveTensor
from meshtrace._torch.dispatch import tree_leaves, tree_map_only
from meshtrace._torch.frames import is_user_file
from meshtrace.capture.declared_step import Step, output_leaves, seed_everything
from meshtrace.capture.events import StepDeclared, StepReturned
from meshtrace.errors import UsageError
from meshtrace.exporting.entry import FunctionModule, export
from meshtrace.tracing.failures.failure import Raised
from meshtrace.tracing.meshes import join_mesh
from meshtrace.tracing.processes.packing import Packed, pack
from meshtrace.tracing.rank import Rank
from meshtrace.verifying.marked_step import random_gradient
from meshtrace.workloads.loading import loaded_on
from meshtrace.workloads.programs import Program


def run(rank: Rank, *, builder: str = "build", random_gradients: bool = False) -> None:
    """Build and run one step.

    ``builder`` names the function to call: the program's own, or its ``reference``.
    """
    program = loaded_on(rank)
    assert isinstance(program, Program)
    mesh = join_mesh(rank)
    with rank.watched(mesh):
        if rank.plan.machine.has_gpus:
            torch.set_default_device("cuda")
        with rank.building():
            step = build_step(getattr(program, builder), *([mesh] if builder == "build" else []))
        if rank.plan.machine.peers == "gloo":
            _require_values(step)
        rank.stream.sites.name_step(step.modules(), step.parameters())
        forward = _forward_of(step, program, rank)
        trains = not program._is_for_inference
        rank.stream.emit(StepDeclared(step, trains, has_backward=trains and program.backward))

        def run_step() -> object:
            rank.process.say("running the forward")
            outputs = forward()
            if trains and program.backward:
                rank.process.say("running the backward")
                _run_backward(outputs, random_gradient if random_gradients else torch.ones_like)
            rank.stream.emit(StepReturned(outputs))
            return outputs

        with rank.recording():
            outputs = run_step()  # A result that is still held when the step ends is no waste.
        del outputs
        if rank.wants_a_second_step:
            with rank.repeating():
                _held = _run_again(run_step)


def _run_again(run_step: Callable[[], object]) -> object:
    try:
        return run_step()
    except Exception as error:
        raise UsageError(
            f"measuring memory runs the step twice, and its second run raised {Raised.of(error)}"
        ) from None


def call_on_mesh(rank: Rank) -> Packed[object]:
    """The script of ``meshtrace.run``, which nothing watches."""
    function = loaded_on(rank)
    assert callable(function)
    mesh = join_mesh(rank)
    seed_everything()
    rank.process.say("running")
    result = function(mesh)
    if any(isinstance(leaf, AsyncCollectiveTensor) for leaf in tree_leaves(result)):
        result = tree_map_only(AsyncCollectiveTensor, lambda tensor: tensor.wait(), result)
    try:
        return pack(result, with_globals=False)
    except UsageError as error:
        raise UsageError(f"its result cannot be pickled: {error.__context__}") from None


def _forward_of(step: Step, program: Program, rank: Rank) -> Callable[[], object]:
    """Return the step's forward, compiled as the program and the machine say."""
    machine, fn = rank.plan.machine, step.fn
    backend: str | None = machine.backend
    if not machine.compiles_for_real and program.compile_options.get("backend") == "eager":
        backend = "eager"
    if machine.compiles_for_real and backend == "eager":
        pass  # Not even Dynamo runs.
    elif program.compile == "export":
        rank.process.say("exporting")
        return rank.compiler.exported(_exported(step, program), step.args, step.kwargs)
    elif program.compile != "manual":
        options = {**program.compile_options, "backend": backend}
        if backend != "inductor":
            options = {key: options[key] for key in options if key not in ("mode", "options")}
        if program.compile == "whole":
            fn = torch.compile(fn, **options)
        else:
            _compile_blocks(step, options)
    return functools.partial(fn, *step.args, **step.kwargs)


def _exported(step: Step, program: Program) -> ExportedProgram:
    fn = step.fn
    if not (program._is_for_inference or isinstance(fn, nn.Module)):
        roots = {name.replace(".", "_"): root for name, root in step.modules().items()}
        fn = FunctionModule(fn, roots[""] if "" in roots else nn.ModuleDict(roots))
    return export(fn, step.args, step.kwargs, **program.compile_options)


def _compile_blocks(step: Step, options: Mapping[str, Any]) -> None:
    blocks = [block for root in step.modules().values() for block in _blocks(root)]
    if not blocks:
        raise UsageError(
            'compile="blocks" compiles the children of an nn.ModuleList or nn.ModuleDict, '
            'and this step has none. Use compile="whole" or compile="manual".'
        )
    for block in blocks:
        if is_user_file(getattr(block.forward, "__code__", _blocks.__code__).co_filename):
            block.compile(**options)
        else:
            # Dynamo skips the frames of torch's own modules, and would compile the pieces.
            block.forward = torch.compile(block.forward, **options)


def _require_values(step: Step) -> None:
    for name, tensor in step.tensors().items():
        if tensor.is_meta:
            raise UsageError(
                f"real ranks need values, and {name} is on the meta device. "
                "Build the model on the CPU, at a size that fits."
            )


def build_step(builder: Callable[..., object], *mesh: DeviceMesh) -> Step:
    """Call a builder, and check what it returns."""
    seed_everything()
    value = builder(*mesh)
    rule = f"{'a program' if mesh else 'a reference'} must return (fn, args) or (fn, args, kwargs)"
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        got = "None" if value is None else f"a {type(value).__name__}{size}"
        raise UsageError(f"{rule}, such as `return model, (x,)`; it returned {got}")
    fn, args, kwargs = value if len(value) == 3 else [*value, {}]
    if not callable(fn):
        raise UsageError(f"{rule}; fn must be callable, and it is a {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise UsageError(
            f"{rule}; args must be a tuple, and it is a {_kind(args)}. "
            "One argument needs its comma: `return model, (x,)`"
        )
    if not isinstance(kwargs, Mapping):
        raise UsageError(f"{rule}; kwargs must be a dict, and it is a {_kind(kwargs)}")
    return Step(fn, tuple(args), dict(kwargs))


def _kind(value: object) -> str:
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    containers = nn.ModuleList | nn.ModuleDict
    for child in module.children():
        if isinstance(module, containers) and not isinstance(child, containers):
            yield child
        else:
            yield from _blocks(child)


def _run_backward(outputs: object, gradient: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Run the backward from every output that requires a gradient."""
    roots = [
        leaf
        for _, leaf in output_leaves(outputs)
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]
    if roots:
        torch.autograd.backward(roots, [gradient(root) for root in roots])
