"""A rank of a job among fake peers, with which it exchanges letters."""

import dataclasses
from contextlib import AbstractContextManager
from typing import NoReturn

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_current_modes
from meshtrace._torch.job_groups import JobGroups
from meshtrace.capture.observers.taping import Taping
from meshtrace.ir.journal import Journal
from meshtrace.ir.tape import Start, Tape
from meshtrace.simulation.linking.letters import Absence, Letter
from meshtrace.worker import worlds
from meshtrace.worker.jobs.rank_kinds import other_kinds_of_rank
from meshtrace.worker.jobs.script import ScriptRank
from meshtrace.worker.linking import Link
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.session import Session
from meshtrace.worker.tasks import TraceJobRank


@perform.register
def trace_job_rank(task: TraceJobRank, process: Process) -> None:
    _FakeRank(task, process).run(task.command.steps)


class _FakeRank(ScriptRank):
    def __init__(self, task: TraceJobRank, process: Process) -> None:
        self._task, self._process = task, process
        launch, has_gpus = task.launch, task.command.device == "cuda"
        self._link = link = Link(
            process, task.rank, task.first_ranks, self._give_up, has_gpus=has_gpus
        )
        world = link.world(worlds.JOB, link.groups.installed, gpus=launch.gpus)
        world = worlds.measuring(world, is_job=True) if task.measures else world
        names = JobGroups(task.rank, launch.world_size)
        session = link.watched_by(
            Session(world, names, Journal(), backend=task.command.backend, say=process.say)
        )
        super().__init__(launch, session, names, link.groups)

    def around_script(self) -> AbstractContextManager[object]:
        return self._link.alternatives.ending_copies()

    def step_starts(self, step: int) -> None:
        """A rank that starts a step can count on what its peers wrote before the last one."""
        super().step_starts(step)
        task, mailbox = self._task, self._link.mailbox
        mailbox.post(("step", step), Letter("step"))
        if 1 < step <= task.command.steps:
            others = tuple(rank for rank in task.first_ranks if rank != task.rank)
            mailbox.collect(("step", step - 1), others, needs_letters=False)

    def _tape(self) -> Tape | None:
        """With the phases and the names of groups that are known by now."""
        calls = self.steps.labelled(self.session.stream.notes.journal.collectives)
        tape = self.session.capture.observer(Taping).tape()
        for index, entry in enumerate(tape.entries if tape else ()):
            if tape and isinstance(entry, Start):
                call = self._names.renamed(
                    next(iter(calls[entry.number : entry.number + 1]), entry.call)
                )
                tape.entries[index] = Start(entry.stream, entry.number, call)
        return tape

    def _give_up(self, absence: Absence) -> NoReturn:
        """A call whose peer was stopped may belong to a step that the peer never began."""
        steps, calls = self.steps, self.session.stream.notes.journal.collectives
        is_joining = any(map(frames.JOIN.runs, frames.outwards()))
        if absence == "stopped" and (
            is_joining or (steps.is_at_limit and calls[-1].kind == "recv")
        ):
            steps.end = len(calls) - 1
            self.end(was_stopped=True)
        self.end(was_stopped=False, finished=False)

    def end(self, *, was_stopped: bool, finished: bool = True) -> NoReturn:
        self._link.mailbox.post("end", Letter("end"))
        with disable_current_modes():
            trace = self.trace_so_far(finished=finished)
            trace = self._link.completed(trace, finished=finished, was_stopped=was_stopped)
            trace = self.as_job(trace, was_stopped=was_stopped)
            if self._task.measures:
                trace = dataclasses.replace(trace, tape=self._tape())
            others = other_kinds_of_rank(self._task, *self._names.mesh(), trace.groups_made)
        self._process.finish(dataclasses.replace(trace, other_ranks=(*trace.other_ranks, *others)))
