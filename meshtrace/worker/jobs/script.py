"""One rank of a job: the user's script, run as ``__main__`` until it has taken its steps."""

import dataclasses
import runpy
import warnings
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import partial

from meshtrace._torch.echoes import without_echoes
from meshtrace._torch.job_groups import JobGroups
from meshtrace.capture.steps import Steps
from meshtrace.simulation.launched_groups import LaunchedGroups
from meshtrace.worker.jobs.endings import explained
from meshtrace.worker.jobs.launch import become_rank
from meshtrace.worker.session import Session
from meshtrace.worker.tasks import JobFacts, Launch, RankTrace


class ScriptRank(ABC):
    """What is the same among fake and real peers."""

    def __init__(
        self, launch: Launch, session: Session, names: JobGroups, groups: LaunchedGroups
    ) -> None:
        self._launch, self._names, self._groups = launch, names, groups
        self.session = session
        self.steps = session.capture.observer(Steps)
        self.steps.at_start = self.step_starts

    def run(self, limit: int) -> None:
        launch, session = self._launch, self.session
        become_rank(launch, self._names.rank)
        session.say("setting up")
        with (
            self._names.watching(),
            without_echoes(),
            session.entered(),
            self.steps.counting(limit, partial(self.end, was_stopped=True)),
            session.step(),
            explained(),
            self.around_script(),
        ):
            # This holds for the CPU's mesh, and not for the GPUs' that it stands for.
            warnings.filterwarnings("ignore", "DTensor .* may not have complete support")
            try:
                # Freeing a DDP model whose group was destroyed can hang, so the globals are kept.
                if launch.is_module:
                    self._kept = runpy.run_module(launch.script, None, "__main__", alter_sys=True)
                else:
                    self._kept = runpy.run_path(launch.script, run_name="__main__")
            except SystemExit as ending:
                if ending.code not in (None, 0):
                    raise
            self.end(was_stopped=False)

    @abstractmethod
    def around_script(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def end(self, *, was_stopped: bool) -> None:
        """Called when the script ends, or is about to take a step too many."""

    def step_starts(self, step: int) -> None:
        self.session.say(f"in step {step}")
        if step == 1:
            self.session.stream.sites.forget_names()

    def trace_so_far(self, *, finished: bool = True) -> RankTrace:
        if finished:
            self.session.capture.finish()
        self.session.stream.in_step = False
        trace = self.session.rank_trace()
        return dataclasses.replace(trace, collectives=trace.collectives[: self.steps.end])

    def as_job(self, trace: RankTrace, *, was_stopped: bool) -> RankTrace:
        """With its steps, and the names that its groups have by now."""
        mesh, order = self._names.mesh()
        facts = JobFacts(
            steps=self.steps.done,
            backwards=self.steps.backwards,
            made_a_group=self._groups.was_initialised,
            was_stopped=was_stopped,
            mesh=mesh,
            mesh_ranks=order,
        )
        calls = map(self._names.renamed, self.steps.labelled(trace.collectives))
        return dataclasses.replace(trace, collectives=tuple(calls), job=facts)
