"""One rank of a job: the user's script, run as ``__main__`` until it has taken its steps."""

import dataclasses
import os
import runpy
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import disable_current_modes
from meshtrace._torch.echoes import without_echoes
from meshtrace._torch.job_groups import JobGroups
from meshtrace.ir.journal import Journal
from meshtrace.simulation.files.overlay import Overlay
from meshtrace.simulation.files.scratch import download_caches, scratch_files
from meshtrace.simulation.linking.letters import Absence, Letter
from meshtrace.worker import worlds
from meshtrace.worker.jobs.endings import OFFLINE, explained
from meshtrace.worker.jobs.launch import become_rank
from meshtrace.worker.jobs.rank_kinds import other_kinds_of_rank
from meshtrace.worker.linking import Link
from meshtrace.worker.performing import Process, perform
from meshtrace.worker.session import Session
from meshtrace.worker.tasks import GroupMade, JobFacts, RankTrace, TraceJobRank


@perform.register
def trace_job_rank(task: TraceJobRank, process: Process) -> RankTrace:
    _JobRank(task, process).run()


class _JobRank:
    def __init__(self, task: TraceJobRank, process: Process) -> None:
        self._task, self._process = task, process
        launch, has_gpus = task.launch, task.command.device == "cuda"
        files = Overlay(task.scratch, download_caches())
        self._link = link = Link(
            process, task.rank, task.first_ranks, self._give_up, has_gpus=has_gpus, files=files
        )
        catch_up = partial(link.mailbox.collect, None, None)
        world = link.world(
            worlds.JOB,
            link.groups.installed,
            partial(scratch_files, files, task.scratch, catch_up),
            gpus=1 if launch.hides_other_gpus else launch.ranks_per_node,
        )
        self._groups = JobGroups(task.rank, launch.world_size)
        self._session = link.watched_by(Session(world, self._groups, Journal(), say=process.say))
        self._groups_made: list[GroupMade] = []
        link.steps.at_start = self._step_starts

    def run(self) -> NoReturn:
        task, session = self._task, self._session
        os.environ.update(OFFLINE)
        become_rank(task.launch, task.rank)
        self._process.say("setting up")
        with (
            self._groups.watching(),
            self._noting_new_groups(),
            without_echoes(),
            session.entered(),
            self._link.steps.counting(task.command.steps, partial(self._end, was_stopped=True)),
            session.step(),
            explained(),
            self._link.alternatives.ending_copies(),
        ):
            # This holds for the CPU's mesh, and not for the GPUs' that it stands for.
            warnings.filterwarnings("ignore", "DTensor .* may not have complete support")
            try:
                if task.launch.is_module:
                    runpy.run_module(task.launch.script, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(task.launch.script, run_name="__main__")
            except SystemExit as ending:
                if ending.code not in (None, 0):
                    raise
            self._end()

    def _noting_new_groups(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def new_group(
                ranks: Iterable[int] | None = None, *args: object, **kwargs: Any
            ) -> object:
                if not kwargs.get("use_local_synchronization"):
                    members = range(dist.get_world_size()) if ranks is None else ranks
                    made = GroupMade(tuple(sorted(map(int, members))), frames.user_line())
                    self._groups_made.append(made)
                return original(ranks, *args, **kwargs)

            return new_group

        return patches.RANK_READS.applied_at("_new_group_with_tag", wrap)

    def _step_starts(self, step: int) -> None:
        """A rank that starts a step can count on what its peers wrote before the last one."""
        task, mailbox = self._task, self._link.mailbox
        self._process.say(f"in step {step}")
        if step == 1:
            self._session.stream.sites.forget_names()
        mailbox.post(("step", step), Letter("step"))
        if 1 < step <= task.command.steps:
            others = tuple(rank for rank in task.first_ranks if rank != task.rank)
            mailbox.collect(("step", step - 1), others, needs_letters=False)

    def _give_up(self, absence: Absence) -> NoReturn:
        """A call whose peer was stopped may belong to a step that the peer never began."""
        steps, calls = self._link.steps, self._session.stream.notes.journal.collectives
        is_joining = any(map(frames.JOIN.runs, frames.outwards()))
        if absence == "stopped" and (
            is_joining or (steps.is_at_limit and calls[-1].kind == "recv")
        ):
            steps.end = len(calls) - 1
            self._end(was_stopped=True)
        self._end(finished=False)

    def _end(self, *, was_stopped: bool = False, finished: bool = True) -> NoReturn:
        session, steps = self._session, self._link.steps
        self._link.mailbox.post("end", Letter("end"))
        with disable_current_modes():
            if finished:
                session.capture.finish()
            session.stream.in_step = False
            trace = session.rank_trace()
            calls = trace.collectives[: steps.end]
            trace = dataclasses.replace(trace, collectives=calls)
            trace = self._link.completed(trace, finished=finished, was_stopped=was_stopped)
            mesh, order = self._groups.mesh()
            facts = JobFacts(
                steps=steps.done,
                backwards=steps.backwards,
                made_a_group=self._link.groups.was_initialised,
                was_stopped=was_stopped,
                mesh=mesh,
                mesh_ranks=order,
                groups_made=tuple(self._groups_made),
            )
            others = other_kinds_of_rank(self._task, mesh, order, self._groups_made)
            trace = dataclasses.replace(
                trace,
                collectives=tuple(map(self._groups.renamed, steps.labelled(calls))),
                other_ranks=(*trace.other_ranks, *others),
                job=facts,
            )
        self._process.finish(trace)
