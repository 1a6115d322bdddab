"""Running a job on gloo ranks."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from meshtrace.errors import UsageError
from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem
from meshtrace.tracing.job_results import assembled, require_training
from meshtrace.tracing.processes import teams
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.real_ranks import RealRanks
from meshtrace.tracing.runs import RanksFailed, Run
from meshtrace.worker.tasks import (
    Launch,
    RankTrace,
    ReadLaunch,
    RealJobRank,
    Result,
    Seat,
    Task,
    TraceRealJobRank,
)
from meshtrace.worker.workloads import Command, Outline

#: Copies of a weight that training needs: itself, its gradient, a bucket, and Adam's two.
_TRAINING_COPIES = 5


@dataclass(frozen=True)
class RealJob:
    ranks: RealRanks
    outline: Outline
    command: Command
    launch: Launch

    def alone(self) -> "RealJob":
        """The same command on one rank."""
        launch = dataclasses.replace(self.launch, nodes=1, ranks_per_node=1)
        return dataclasses.replace(self, launch=launch)

    def perform(
        self, task: Callable[[RealJobRank], Task[Result]], *, copies: int = 0
    ) -> tuple[Run, list[Result]]:
        """``copies`` is how many more of its weights a rank needs room for."""
        world, name = self.launch.world_size, self.outline.name
        if world > (most := teams.most_ranks()):
            raise UsageError(
                f"{name} needs {world:,} real processes, and this machine has room for {most}. "
                "Give the command fewer ranks, such as --nproc-per-node 2."
            )
        room = (teams.free_memory() // world - teams.RANK_BYTES) // (_TRAINING_COPIES + copies)
        outline = dataclasses.replace(self.outline, mesh={"world": world})

        def for_seat(seat: Seat) -> Task[Result]:
            return task(RealJobRank(self.command, self.launch, room, seat))

        run, results = self.ranks.perform(outline, for_seat)
        for problem in run.problems:
            if isinstance(problem, RanksFailed) and problem.failure.kind == "refused":
                raise UsageError(f"{name}: {problem.failure.cause}")
        return run, results

    def assembled(self, traces: Sequence[RankTrace]) -> Run:
        """A rank that has joined follows its peers for longer than these were watched."""
        results = dict(enumerate(traces))
        require_training(self.outline.name, results, {})
        stopped = {n: each for n, each in results.items() if each.job and each.job.was_stopped}
        return assembled(self.outline, stopped or results, {})

    def trace(self) -> Run:
        run, results = self.perform(TraceRealJobRank)
        return run if run.problems else self.assembled(results)


@dataclass(frozen=True)
class RealJobs:
    check_agreement: Callable[[Trace], Sequence[Problem]]
    timeout: float
    progress: Progress

    @contextmanager
    def opened(self, outline: Outline, command: Command) -> Iterator[RealJob]:
        read, progress = ReadLaunch(command), self.progress
        with Loader(
            read,
            label=outline.name,
            progress=progress,
            for_real_ranks=True,
            env=command.env,
            network=outline.network,
        ) as loader:
            ranks = RealRanks(loader, self.check_agreement, self.timeout, progress)
            outline = dataclasses.replace(outline, file=outline.file or loader.result.script)
            yield RealJob(ranks, outline, command, loader.result)
