"""The tasks that run a workload or a function on one rank."""

import dataclasses
import math
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch.c10d import AsyncCollectiveTensor
from meshtrace._torch.dispatch import disable_current_modes, tree_leaves, tree_map_only
from meshtrace._torch.echoes import without_echoes
from meshtrace._torch.frames import source_name
from meshtrace._torch.patching import together
from meshtrace.capture.observers.taping import Taping
from meshtrace.errors import UsageError
from meshtrace.ir.journal import Journal
from meshtrace.simulation.gpus import GPUS_PER_HOST
from meshtrace.simulation.linking.letters import Absence
from meshtrace.simulation.peers import make_mesh, set_launcher_variables
from meshtrace.simulation.weightless import weightless
from meshtrace.worker import worlds
from meshtrace.worker.failures import Raised
from meshtrace.worker.linking import Link
from meshtrace.worker.loading import loaded_on
from meshtrace.worker.packing import Packed, pack
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.protocol import JournalLine
from meshtrace.worker.session import Session, seated
from meshtrace.worker.step import Step, run_backward, seed
from meshtrace.worker.tasks import (
    CallFunction,
    MeasureWeights,
    RankTrace,
    Seat,
    TraceLinkedRank,
    TraceRank,
)
from meshtrace.worker.workloads import StepWorkload


def open_session(
    world: worlds.World, workload: StepWorkload, mesh: DeviceMesh, seat: Seat, process: Process
) -> Session:
    """With real peers the journal goes out as it grows, in case this rank never returns."""
    outline, is_real = workload.outline(), seat.timeout is not None
    journal = Journal((lambda line: process.send(JournalLine(line))) if is_real else None)
    source = source_name(outline.file, outline.line)
    return Session(world, mesh, journal, source=source, backend=workload.backend, say=process.say)


def run_program(
    program: StepWorkload, session: Session, mesh: DeviceMesh, seat: Seat
) -> Callable[[], None]:
    """Build the step and run it. Gives a function that runs it again."""
    with session.building():
        step = Step.build(program.build, mesh)
    if seat.timeout is not None:
        step.require_values()
    session.stream.sites.name_step(step.modules(), step.parameters())
    if program.compile == "export":
        session.say("exporting")
        forward = session.compiler.exported(step.exported(program), step.args, step.kwargs)
    else:
        is_eager = program.compile_options.get("backend") == "eager"
        forward = step.compiled(program, "eager" if is_eager else program.backend)
    if Taping in session.world.observers:
        session.capture.observer(Taping).start_program(step.tensors().values())

    def run_step() -> None:
        session.say("running the forward")
        with session.step():
            outputs = forward()
            if program.backward:
                session.say("running the backward")
                run_backward(outputs)

    run_step()
    return run_step


def _with_tape(trace: RankTrace, session: Session, run_step: Callable[[], None]) -> RankTrace:
    """A steady step is the second, which has the optimizer's state. The trace stays the first's."""
    session.capture.keep_only(worlds.MEASURING)
    try:
        with together(*(each() for each in session.world.while_repeating)):
            run_step()
    except Exception as error:
        raise UsageError(
            f"measuring memory runs the step twice, and its second run raised {Raised.of(error)}"
        ) from None
    return dataclasses.replace(trace, tape=session.capture.observer(Taping).tape())


@perform.register
def trace_rank(task: TraceRank, process: Process) -> RankTrace:
    workload = loaded_on(task.seat, process, task.name, StepWorkload)  # type: ignore[type-abstract]
    choose = worlds.fake_tracing if task.seat.timeout is None else worlds.gloo_tracing
    with seated(task.seat, process) as mesh:
        world = worlds.measuring(choose(workload)) if task.measures else choose(workload)
        session = open_session(world, workload, mesh, task.seat, process)

        def traced() -> RankTrace:
            trace = _rank_trace(session, task.seat, process)
            return dataclasses.replace(trace, lineage=session.lineage())

        with session.entered():
            run_step = run_program(workload, session, mesh, task.seat)
            if task.measures:
                with disable_current_modes():
                    trace = traced()
                return _with_tape(trace, session, run_step)
    return traced()


def _rank_trace(session: Session, seat: Seat, process: Process) -> RankTrace:
    if process.reloading is not None:
        session.stream.notes.axes_read += seat.mesh
        session.stream.notes.rank_read = process.reloading.source
    return session.rank_trace()


@perform.register
def trace_linked_rank(task: TraceLinkedRank, process: Process) -> RankTrace:
    seat = task.seat
    program = loaded_on(seat, process, task.name, StepWorkload)  # type: ignore[type-abstract]
    has_gpus, world_size = program.device == "cuda", math.prod(seat.mesh.values())
    set_launcher_variables(seat.rank, world_size)

    def give_up(absence: Absence) -> NoReturn:
        process.finish(link.completed(_rank_trace(session, seat, process), finished=False))

    link = Link(
        process,
        seat.rank,
        task.first_ranks,
        give_up,
        has_gpus=has_gpus,
        keeps_weights=program.tensors == "real",
    )
    with link.groups.installed(), without_echoes():
        dist.init_process_group("nccl" if has_gpus else "gloo")
        mesh = make_mesh(seat.mesh)
        world = link.world(worlds.TRACING, gpus=GPUS_PER_HOST)
        world = worlds.measuring(world) if task.measures else world
        session = link.watched_by(open_session(world, program, mesh, seat, process))
        with session.entered():
            with link.alternatives.ending_copies():
                run_step = run_program(program, session, mesh, seat)
            if task.measures:
                with disable_current_modes():
                    trace = link.completed(_rank_trace(session, seat, process))
                link.stop_trying_values()
                return _with_tape(trace, session, run_step)
        return link.completed(_rank_trace(session, seat, process))


@perform.register
def measure_weights(task: MeasureWeights, process: Process) -> int:
    program = process.find(task.name, StepWorkload)  # type: ignore[type-abstract]
    with seated(Seat(program.mesh, 0), process) as mesh, weightless():
        tensors = Step.build(program.build, mesh).tensors()
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def call_on_mesh(function: Callable[[DeviceMesh], object], seat: Seat, process: Process) -> object:
    with seated(seat, process) as mesh:
        seed()
        process.say("running")
        result = function(mesh)
        if any(isinstance(leaf, AsyncCollectiveTensor) for leaf in tree_leaves(result)):
            return tree_map_only(AsyncCollectiveTensor, lambda tensor: tensor.wait(), result)
        return result


@perform.register(CallFunction)
def call_function(task: CallFunction[object], process: Process) -> Packed[object]:
    function = loaded_on(task.seat, process, task.name, object)
    assert callable(function)
    result = call_on_mesh(function, task.seat, process)
    try:
        return pack(result, with_globals=False)
    except UsageError as error:
        raise UsageError(f"its result cannot be pickled: {error.__context__}") from None
