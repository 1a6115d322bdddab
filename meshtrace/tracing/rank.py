"""What a rank's process does to trace a program."""

import math
from collections.abc import Mapping
from contextlib import nullcontext

import msgspec
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshtrace.tracing.capture.backend import Backend
from meshtrace.tracing.capture.mode import in_new_threads
from meshtrace.tracing.capture.recorder import Recorder
from meshtrace.tracing.capture.weightless import weightless
from meshtrace.tracing.loading import loaded
from meshtrace.tracing.processes.supervision import Report
from meshtrace.tracing.program import Program
from meshtrace.tracing.step import Step, run_backward
from meshtrace.tracing.user_code import source_name


def make_mesh(sizes: Mapping[str, int]) -> DeviceMesh:
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def trace_fake_rank(report: Report, name: str, rank: int) -> bytes:
    program: Program = loaded[name]
    world_size = math.prod(program.mesh.values())
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    mesh = make_mesh(program.mesh)
    fake = program.tensors == "fake"
    recorder = Recorder(mesh, source_name(program.file, program.line))
    backend = Backend(recorder, fake=fake, report=report)
    with in_new_threads(recorder), weightless() if fake else nullcontext(), backend.installed():
        report("building")
        step = Step.build(program.build, mesh)
        recorder.sites.name_modules(step.modules())
        if program.compile == "export":
            report("exporting")
            run = backend.exported(step.exported(program), step)
        else:
            run = step.compiled(program, "aot_eager")
        report("running the forward")
        with recorder.recording():
            outputs = run()
            if program.backward:
                report("running the backward")
                run_backward(outputs)
    return msgspec.json.encode(recorder.result())
