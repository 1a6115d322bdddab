"""A rank of a job on gloo, with real weights."""

import dataclasses
import itertools
import threading
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_current_modes, without_torch_functions
from meshtrace._torch.job_groups import JobGroups
from meshtrace.capture.steps import Steps
from meshtrace.errors import UsageError
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.journal import Entry, Journal
from meshtrace.simulation.cuda.runtime import cuda_runtime
from meshtrace.simulation.launched_groups import LaunchedGroups
from meshtrace.simulation.peers import Meeting
from meshtrace.worker import worlds
from meshtrace.worker.jobs.script import ScriptRank
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.protocol import Done, JournalLine
from meshtrace.worker.session import Session
from meshtrace.worker.tasks import RankTrace, RealJobRank, TraceRealJobRank


@perform.register
def trace_real_job_rank(task: TraceRealJobRank, process: Process) -> None:
    RealRank(task.rank, process, verifies=False).run(task.rank.command.steps)


class RealRank(ScriptRank):
    """After its last step it reports, and goes on in silence: a peer may need its next call."""

    def __init__(self, task: RealJobRank, process: Process, *, verifies: bool) -> None:
        self._task, self._process, self.has_reported = task, process, False
        launch, seat, has_gpus = task.launch, task.seat, task.command.device == "cuda"
        assert process.store_socket is not None
        assert seat.timeout is not None
        meeting = Meeting(process.store_socket, seat.timeout)
        process.say("meeting its peers", waits_for_peers=True)
        store, numbers = meeting.store(seat.rank), itertools.count()
        groups = LaunchedGroups(
            "gloo", lambda: dist.PrefixStore(str(next(numbers)), store), has_gpus=has_gpus
        )
        world = worlds.gloo_job(
            groups.installed,
            partial(patches.GROUP_TIMEOUT.applied, lambda _: meeting.limit),
            *[lambda: cuda_runtime(launch.gpus, self.steps.capturing)] * has_gpus,
            has_gpus=has_gpus,
            verifies=verifies,
        )
        world = dataclasses.replace(world, observers=(Steps, *world.observers))
        # The caller reads the journals as they grow, and knows of no axis but the world's.
        names = JobGroups(seat.rank, launch.world_size, names_early=False)
        journal = Journal(lambda line: process.send(JournalLine(line)))
        super().__init__(
            launch,
            Session(world, names, journal, backend=task.command.backend, say=process.say),
            names,
            groups,
        )

    def run(self, limit: int) -> None:
        try:
            super().run(limit)
        finally:
            if self.has_reported:
                threading.Event().wait()

    def around_script(self) -> AbstractContextManager[object]:
        room, taken = self._task.room, 0

        def count(module: nn.Module, name: str, weight: torch.Tensor | None) -> None:
            nonlocal taken
            is_new = module._parameters.get(name) is None and not isinstance(weight, DTensor)
            if is_new and weight is not None and not nn.parameter.is_lazy(weight):
                taken += weight.nbytes
            if taken > room:
                raise UsageError(
                    f"its weights take more than {format_bytes(room)}, which is all that this "
                    "machine has room for on each real rank. Give the script a smaller model, "
                    "or the command fewer ranks."
                )

        return register_module_parameter_registration_hook(count)

    def result(self, trace: RankTrace) -> object:
        return trace

    def end(self, *, was_stopped: bool) -> None:
        if self.has_reported:
            return
        process, session = self._process, self.session
        with disable_current_modes(), without_torch_functions():
            trace = self.as_job(self.trace_so_far(), was_stopped=was_stopped)
            result = self.result(dataclasses.replace(trace, lineage=session.lineage()))
        if not was_stopped:
            session.stream.notes.journal.add(Entry(finished=True))
        process.send(Done(result))
        self.has_reported, process.send = True, lambda message: None
