"""The tasks that run a workload or a function on one rank."""

from collections.abc import Callable
from functools import singledispatch

from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch.c10d import AsyncCollectiveTensor
from meshtrace._torch.dispatch import tree_leaves, tree_map_only
from meshtrace._torch.frames import source_name
from meshtrace._torch.version import format_version, torch_version
from meshtrace.errors import UsageError
from meshtrace.ir.journal import Journal
from meshtrace.simulation.weightless import weightless
from meshtrace.worker import worlds
from meshtrace.worker.loading import loaded_on
from meshtrace.worker.packing import Packed, pack
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.protocol import JournalLine
from meshtrace.worker.session import Session, seated
from meshtrace.worker.step import Step, run_backward, seed
from meshtrace.worker.tasks import CallFunction, MeasureWeights, RankTrace, Seat, TraceRank
from meshtrace.worker.workloads import StepWorkload, Workload


def open_session(
    world: worlds.World, workload: Workload, mesh: DeviceMesh, seat: Seat, process: Process
) -> Session:
    """With real peers the journal goes out as it grows, in case this rank never returns."""
    outline, is_real = workload.outline(), seat.timeout is not None
    journal = Journal((lambda line: process.send(JournalLine(line))) if is_real else None)
    source = source_name(outline.file, outline.line)
    return Session(world, mesh, journal, source=source, say=process.say)


@singledispatch
def run_workload(workload: Workload, session: Session, seat: Seat) -> None:
    """Set a workload up inside ``session.building()``, and run it inside ``session.step()``."""
    raise NotImplementedError(f"nothing runs a {type(workload).__name__}")


@run_workload.register
def run_program(program: StepWorkload, session: Session, seat: Seat) -> None:
    with session.building():
        step = Step.build(program.build, session.mesh)
    if seat.timeout is not None:
        step.require_values()
    session.stream.sites.name_modules(step.modules())
    if program.compile == "export":
        session.say("exporting")
        forward = session.compiler.exported(step.exported(program), step.args, step.kwargs)
    else:
        is_eager = program.compile_options.get("backend") == "eager"
        forward = step.compiled(program, "eager" if is_eager else "aot_eager")
    session.say("running the forward")
    with session.step():
        outputs = forward()
        if program.backward:
            session.say("running the backward")
            run_backward(outputs)


@perform.register
def trace_rank(task: TraceRank, process: Process) -> RankTrace:
    workload = loaded_on(task.seat, process, task.name, Workload)  # type: ignore[type-abstract]
    choose = worlds.fake_tracing if task.seat.timeout is None else worlds.gloo_tracing
    with seated(task.seat, process) as mesh:
        session = open_session(choose(workload), workload, mesh, task.seat, process)
        with session.entered():
            run_workload(workload, session, task.seat)
    if process.reloading is not None:
        session.stream.notes.axes_read += task.seat.mesh
        session.stream.notes.rank_read = process.reloading.source
    return rank_trace(session)


def rank_trace(session: Session) -> RankTrace:
    notes = session.stream.notes
    return RankTrace(
        torch=format_version(torch_version()),
        collectives=tuple(notes.journal.collectives),
        graphs=tuple(notes.graphs),
        findings=tuple(notes.journal.findings),
        modules=session.stream.sites.modules,
        disputed_axes=tuple(notes.disputed_axes),
        rank_read=notes.rank_read,
        axes_read=tuple(dict.fromkeys(notes.axes_read)),
        other_ranks=tuple(dict.fromkeys(notes.other_ranks)),
    )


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
