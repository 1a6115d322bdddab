"""What a rank's process does to trace a program."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext

import msgspec
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshtrace.ir.journal import Journal
from meshtrace.tracing.capture.as_cuda import BuildingOnCpu, as_cuda
from meshtrace.tracing.capture.backend import Backend
from meshtrace.tracing.capture.mode import in_new_threads
from meshtrace.tracing.capture.pipelines import stages_without_peers
from meshtrace.tracing.capture.rank_reads import RankReads
from meshtrace.tracing.capture.recorder import Recorder
from meshtrace.tracing.capture.waste import EagerWaste
from meshtrace.tracing.capture.weightless import weightless
from meshtrace.tracing.loading import loaded
from meshtrace.tracing.processes.supervision import Report
from meshtrace.tracing.program import Program
from meshtrace.tracing.step import Step, run_backward
from meshtrace.tracing.user_code import source_name


def make_mesh(sizes: Mapping[str, int]) -> DeviceMesh:
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def set_launcher_variables(rank: int, world_size: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))


def _fake_mesh(program: Program, rank: int) -> DeviceMesh:
    world_size = math.prod(program.mesh.values())
    set_launcher_variables(rank, world_size)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    return make_mesh(program.mesh)


def trace_fake_rank(report: Report, name: str, rank: int) -> bytes:
    program: Program = loaded[name]
    return trace_step(report, program, _fake_mesh(program, rank), real=False)


def trace_step(report: Report, program: Program, mesh: DeviceMesh, *, real: bool) -> bytes:
    """With real peers, the journal goes out as it grows, in case this rank never returns."""
    fake = program.tensors == "fake" and not real
    journal = Journal(report if real else None)
    recorder = Recorder(mesh, source_name(program.file, program.line), journal)
    recorder.waste = EagerWaste(journal)
    backend, reads = Backend(recorder, fake=fake, report=report), RankReads()
    tensors = weightless() if fake else nullcontext()
    device = as_cuda() if program.device == "cuda" and not real else nullcontext()
    peers = nullcontext if real else stages_without_peers  # Twice: the builder may import them.
    with (
        in_new_threads(recorder),
        recorder.waste.watching(),
        device,
        tensors,
        backend.installed(),
        reads.watching(),
    ):
        report("building")
        with (
            peers(),
            reads.watching_environment(),
            reads.watching_new_groups(),
            recorder.uneven.watching_builder(),
        ):
            step = Step.build(
                BuildingOnCpu.around(program.build) if program.device == "cuda" else program.build,
                mesh,
            )
        if real:
            step.require_values()
        recorder.sites.name_modules(step.modules())
        if program.compile == "export":
            report("exporting")
            run = backend.exported(step.exported(program), step)
        else:
            run = step.compiled(program, "aot_eager")
        report("running the forward")
        with peers(), recorder.recording():
            outputs = run()
            if program.backward:
                report("running the backward")
                run_backward(outputs)
    axes = {axis for group in reads.groups for axis in recorder.groups.axes_reached(group)}
    # Groups that part the whole world evenly, as those of a flattened mesh do, set no rank apart.
    sizes = Counter(len(ranks) for ranks in reads.made)
    members = [ranks[0] for ranks in reads.made if len(ranks) * sizes[len(ranks)] % mesh.size()]
    seen = msgspec.structs.replace(
        recorder.result(),
        other_ranks=(*recorder.uneven.ranks, *members),
        rank_read=next(iter(reads.sources), None),
        axes_read=tuple(axes),
    )
    return msgspec.json.encode(seen)


def weigh(report: Report, name: str) -> int:
    """The bytes of a program's weights and inputs, unsharded."""
    program: Program = loaded[name]
    mesh = _fake_mesh(program, 0)
    with weightless():
        tensors = Step.build(program.build, mesh).tensors()
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
