"""The order of ``verify``'s runs, and what is made of them. This loads no torch."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from meshtrace.errors import MeshtraceError, SimulationFailed, StoppedByFence, UsageError
from meshtrace.ir.finding import Problem
from meshtrace.machine.specs import CompilerBackend
from meshtrace.tracing.assembly import require_steps
from meshtrace.tracing.failures.problems import RanksFailed
from meshtrace.tracing.plans import Plan, lazy
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.packing import Packed
from meshtrace.tracing.results import Run
from meshtrace.tracing.supervisor import Supervisor
from meshtrace.verifying.not_compared import (
    FreedWeights,
    NoGradients,
    NoReference,
    NotFinite,
    OtherSteps,
    OtherWeights,
    RowsOfOutput,
    other_inputs,
)
from meshtrace.verifying.partly_compared import partly_compared
from meshtrace.verifying.quantities import Comparison, Measured, Tolerance, own_to_each_rank
from meshtrace.verifying.samples import SampleKey, pooled
from meshtrace.verifying.wrong_numbers import Suspects, WrongNumbers

_RECORDER = lazy("verifying.recorder:Recorder")
_COMPARE = lazy("verifying.comparer:compare_records")
_RUNS_WITH_OTHER_ROUNDING = 2
_MAX_PROBLEMS = 10
#: A step leaves a weight and a gradient, which the rank, the caller and the comparer each hold.
_COPIES_A_STEP = 8


@dataclass(frozen=True)
class Verifier:
    supervisor: Supervisor
    backend: CompilerBackend
    tolerance: Tolerance
    ranks: tuple[Loader, Plan]
    #: With None, the reference is the same plan on one rank.
    reference: tuple[Loader, Plan] | None
    #: Whether the backward that we add starts from random gradients, instead of ones.
    random_gradients: bool = False

    @property
    def _has_steps(self) -> bool:
        return self.ranks[1].steps is not None

    def verify(self) -> Run:
        plan = self.ranks[1]
        if self._has_steps and self.reference is None and plan.launch.world_size == 1:
            raise UsageError(
                f"{plan.name} has one rank, and would be compared with itself. "
                "Give the command more ranks, or give a reference."
            )
        if self._has_steps and self.reference is None and plan.launch.is_started_by_the_script:
            raise UsageError(
                f"{plan.name} starts its ranks itself, so its command cannot be cut down to one. "
                "Give the command for one rank as the reference."
            )
        run = require_steps(plan, self._record(*self.ranks, self.backend))
        if run.problems:
            return run
        if self._has_steps and not any(each.has_updates for each in run.results.values()):
            raise UsageError(f"{plan.name} never updates its weights, and verify compares updates")
        reference = self._run_reference(run)
        if isinstance(reference, Problem):
            return run.with_problems(reference)
        found = self._compare(run, reference)
        source = run.trace.source
        if found.out_of_reach:
            return run.with_problems(FreedWeights(found.out_of_reach, found.source or source))
        if found.unpaired:
            return run.with_problems(OtherWeights(found.unpaired, source))
        problems: list[Problem] = []
        if found.wrong:
            problems, found = self._explained(run, reference, found)
        if problems and not self._has_steps:  # That replicas then differ as well is no news.
            run = dataclasses.replace(run, results={})
        if not found.has_gradients:
            problems.append(NoGradients(found.source or source))
        if found.not_finite:
            problems.append(NotFinite(found.not_finite, source))
        if not problems and _steps(run) != _steps(reference):
            problems.append(OtherSteps((_steps(run), _steps(reference)), source))
        if not problems and found.has_backward and not self.random_gradients:
            problems += dataclasses.replace(self, random_gradients=True).verify().problems
        if not problems and not self.random_gradients:
            problems += partly_compared(found.gaps, found.source or source)
        return run.with_problems(*problems)

    def _record(
        self, loader: Loader, plan: Plan, backend: CompilerBackend, rounding_seed: int | None = None
    ) -> Run:
        plan = dataclasses.replace(
            plan.watched_by(_RECORDER.bind(rounding_seed=rounding_seed)),
            script=plan.script.bind(random_gradients=True)
            if self.random_gradients
            else plan.script,
            machine=dataclasses.replace(plan.machine, backend=backend, compiles_for_real=True),
            weight_copies=plan.weight_copies + (_COPIES_A_STEP * plan.steps if plan.steps else 3),
        )
        return self.supervisor.run(loader, plan)

    def _record_reference(self, rounding_seed: int | None = None) -> Run:
        loader, plan = self.reference or (self.ranks[0], self.ranks[1].on_one_rank())
        return self._record(loader, plan, "eager", rounding_seed)

    def _run_reference(self, ours: Run) -> Run | Problem:
        no_reference = partial(
            NoReference, is_given=self.reference is not None, source=ours.trace.source
        )
        try:
            run = self._record_reference()
        except (StoppedByFence, SimulationFailed):
            raise
        except UsageError as error:
            return no_reference(str(error).removeprefix(f"{ours.trace.program}: "))
        failed = next((each for each in run.problems if isinstance(each, RanksFailed)), None)
        if failed and not self._has_steps:
            return dataclasses.replace(failed, ranks=())
        if failed:
            return no_reference(
                failed.failure.cause if failed.failure.kind == "refused" else failed
            )
        if run.problems:
            return no_reference("its ranks disagree about their collectives")
        if self._has_steps and not _steps(run):
            return no_reference("it never took an optimizer step")
        return run

    def _explained(
        self, run: Run, reference: Run, found: Comparison
    ) -> tuple[list[Problem], Comparison]:
        """Return the problems behind a difference, and what is left of the difference.

        It is the job's fault only if neither other inputs nor rounding explain it.
        """
        eager = run if self.backend == "eager" else self._record(*self.ranks, "eager")
        ours, theirs = (
            pooled(each.seen for each in _measured(side)) for side in (eager, reference)
        )
        own, source = own_to_each_rank(ours, theirs), run.trace.source
        found, shaken = found.without(own), list[Run]()
        other = other_inputs(ours, theirs, found.step, is_job=self._has_steps)
        if other is None and found.may_be_noise(self.tolerance):
            # A run that fails with other rounding tells nothing, and so excuses nothing.
            runs = map(self._record_reference, range(_RUNS_WITH_OTHER_ROUNDING))
            shaken = [each for each in runs if not each.problems]
            found = self._compare(run, reference, shaken).without(own)
            other = other_inputs(ours, theirs, found.step, is_job=self._has_steps)
            other = other if found.wrong else None
        if other is not None:
            return [dataclasses.replace(other, source=other.source or source)], Comparison()

        outputs = [each.name for each in own if each.kind == "output"]
        if outputs:  # A rank would draw the random gradient of its own output as if of the whole.
            found = dataclasses.replace(found, has_backward=False)
        rows = [name for name in outputs if theirs[SampleKey(1, "output", name)][0].numel > 1]
        if rows and found.wrong and all(each.kind == "gradient" for each in found.wrong):
            return [RowsOfOutput(rows[0], source)], Comparison()
        when_eager: Comparison | Problem = found
        if found.wrong and eager is not run:
            when_eager = next(iter(eager.problems), None) or self._compare(eager, reference, shaken)
        is_a_jobs_gradient = self._has_steps and any(q.kind == "gradient" for q in found.wrong)
        suspects = Suspects.of(ours, theirs, found.step) if is_a_jobs_gradient else None
        wrong = self._wrong_numbers(found, when_eager, source)
        return [dataclasses.replace(each, suspects=suspects) for each in wrong], found

    def _wrong_numbers(
        self, found: Comparison, when_eager: Comparison | Problem, source: str | None
    ) -> Iterator[WrongNumbers]:
        """Yield a problem for each wrong tensor.

        Over several steps one wrong tensor spoils the others, so only the first is shown.
        """
        quantities, most = list(found.wrong), 1 if self._has_steps else _MAX_PROBLEMS
        for number, quantity in enumerate(quantities[:most], 1):
            yield WrongNumbers(
                quantity,
                found.wrong[quantity],
                self.backend,
                when_eager if isinstance(when_eager, Problem) else when_eager.verdict_on(quantity),
                found.source or source,
                random_gradients=self.random_gradients,
                others=tuple(quantities[most:]) if number == most else (),
                is_job=self._has_steps,
                batch_norm=found.batch_norm,
            )

    def _compare(self, ours: Run, theirs: Run, shaken: Sequence[Run] = ()) -> Comparison:
        def records(run: Run) -> list[Packed[object]]:
            return [each.record for each in _measured(run)]

        loader, plan = self.ranks
        script = _COMPARE.bind(
            ranks=records(ours),
            reference=records(theirs),
            shaken=list(map(records, shaken)),
            tolerance=self.tolerance,
        )
        run = self.supervisor.run(loader, Plan(name=plan.name, script=script).on_gloo())
        for problem in run.problems:
            assert isinstance(problem, RanksFailed)
            raise MeshtraceError(f"{plan.name}: cannot compare: {problem.failure.cause}")
        return cast(Comparison, run.results[0].value)


def _measured(run: Run) -> list[Measured]:
    return [result.report(Measured) for result in run.results.values()]


def _steps(run: Run) -> int:
    return max((result.steps for result in run.results.values()), default=0)
