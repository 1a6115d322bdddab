"""Verifying a job. Both sides keep their numbers, and a third process compares them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from meshtrace.errors import MeshtraceError, StoppedByFence, UsageError
from meshtrace.tracing.job_results import facts_of
from meshtrace.tracing.processes import teams
from meshtrace.tracing.real_jobs import RealJob, RealJobs
from meshtrace.tracing.runs import RanksFailed, Run
from meshtrace.tracing.verifying.outcomes import (
    RUNS_WITH_OTHER_ROUNDING,
    Compared,
    NoReference,
    OtherSteps,
    OtherWeights,
)
from meshtrace.worker.packing import Packed
from meshtrace.worker.tasks import Backend
from meshtrace.worker.verifying.samples import other_inputs, pooled
from meshtrace.worker.verifying.tasks import (
    CompareJobs,
    JobComparison,
    Measured,
    MeasureJobRank,
    Tolerance,
)
from meshtrace.worker.workloads import Outline

#: A step leaves a weight and a gradient, which the rank, the caller and the comparer each hold.
_COPIES_A_STEP = 8
_Side = Sequence[Measured]


def verify_job(jobs: RealJobs, outline: Outline, backend: Backend, tolerance: Tolerance) -> Run:
    command = outline.command
    assert command is not None
    with ExitStack() as stack:
        job = stack.enter_context(jobs.opened(outline, command))
        if command.reference is not None:
            reference = stack.enter_context(jobs.opened(outline, command.reference))
        elif job.launch.world_size == 1:
            raise UsageError(
                f"{outline.name} has one rank, and would be compared with itself. "
                "Give the command more ranks, or give a reference."
            )
        else:
            reference = job.alone()
        return _Verifier(job, reference, backend, tolerance).verify()


@dataclass(frozen=True)
class _Verifier:
    job: RealJob
    reference: RealJob
    backend: Backend
    tolerance: Tolerance

    def verify(self) -> Run:
        run, ours = _measured(self.job, self.backend)
        if run.problems:
            return run
        run = self.job.assembled([each.trace for each in ours])
        if isinstance(theirs := self._run_reference(), RanksFailed | str):
            is_given = self.job.command.reference is not None
            return run.with_problems(NoReference(theirs, is_given, run.trace.source))
        found = self._compare(ours, theirs)
        if found.unpaired:
            return run.with_problems(OtherWeights(found.unpaired, run.trace.source))
        if found.wrong:
            run = self._explained(run, found, ours, theirs)
        else:
            run = Compared(run, not_finite=found.not_finite).with_problems()
        if not run.problems and (steps := (_steps(ours), _steps(theirs)))[0] != steps[1]:
            return run.with_problems(OtherSteps(steps, run.trace.source))
        return run

    def _run_reference(self) -> _Side | RanksFailed | str:
        """Its results, or else what went wrong."""
        try:
            run, results = _measured(self.reference, "eager")
        except StoppedByFence:
            raise
        except UsageError as error:
            return str(error).removeprefix(f"{self.job.outline.name}: ")
        if run.problems:
            failed = (each for each in run.problems if isinstance(each, RanksFailed))
            return next(failed, "its ranks disagree about their collectives")
        return results if _steps(results) else "it never took an optimizer step"

    def _explained(self, run: Run, found: JobComparison, ours: _Side, theirs: _Side) -> Run:
        """A difference is the job's fault only if neither the inputs nor rounding explain it."""
        eager_run, eager = (run, ours) if self.backend == "eager" else _measured(self.job, "eager")
        seen = [pooled(each.seen for each in side) for side in (eager, theirs)]
        shaken: list[_Side] = []
        other = other_inputs(seen[0], seen[1], found.step, is_job=True)
        if other is None and Compared(run, found.wrong).may_be_noise(self.tolerance):
            runs = (_measured(self.reference, "eager", n) for n in range(RUNS_WITH_OTHER_ROUNDING))
            shaken = [results for _, results in runs if results]
            found = self._compare(ours, theirs, shaken)
            other = other_inputs(seen[0], seen[1], found.step, is_job=True) if found.wrong else None
        if other is not None:
            return run.with_problems(other)
        compared = without = Compared(run, found.wrong, found.not_finite)
        if found.wrong and eager is not ours:
            without = Compared(
                eager_run, self._compare(eager, theirs, shaken).wrong if eager else {}
            )
        problems = compared.problems(self.backend, without, most=1)
        return compared.with_problems(
            *(
                replace(
                    each,
                    is_job=True,
                    batch_norm=found.batch_norm,
                    source=found.source or each.source,
                )
                for each in problems
            )
        )

    def _compare(self, ours: _Side, theirs: _Side, shaken: Sequence[_Side] = ()) -> JobComparison:
        task = CompareJobs(
            _numbers(ours), _numbers(theirs), list(map(_numbers, shaken)), self.tolerance
        )
        real = self.job.ranks
        (comparer,) = teams.run_team(
            real.loader, lambda seat: task, {}, timeout=real.timeout, progress=real.progress
        )
        if comparer.failure is not None:
            raise MeshtraceError(
                f"{self.job.outline.name}: cannot compare: {comparer.failure.cause}"
            )
        return teams.results_of([comparer])[0]


def _measured(job: RealJob, backend: Backend, seed: int | None = None) -> tuple[Run, _Side]:
    copies = _COPIES_A_STEP * job.command.steps
    return job.perform(partial(MeasureJobRank, backend, seed), copies=copies)


def _numbers(side: _Side) -> list[Packed[object]]:
    return [each.numbers for each in side]


def _steps(side: _Side) -> int:
    return max(facts_of(each.trace).steps for each in side)
