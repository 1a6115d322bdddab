"""From targets or a program object to reviewed traces, on the ranks that the settings ask for."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from meshtrace.api.reviewing import review, with_memory_checked
from meshtrace.api.settings import Settings
from meshtrace.api.targets import Target
from meshtrace.errors import MeshtraceError, StoppedByFence, UsageError
from meshtrace.graph_checks.agreement import check_agreement
from meshtrace.ir import Trace
from meshtrace.tracing import fake_ranks, real_ranks
from meshtrace.tracing.linked.job_ranks import trace_job
from meshtrace.tracing.linked.program_ranks import needs_linked_ranks, trace_on_linked_ranks
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.processes.openings import opening_imports
from meshtrace.tracing.processes.servers import expect_inductor
from meshtrace.tracing.real_jobs import RealJobs
from meshtrace.tracing.runs import Run
from meshtrace.tracing.verifying.jobs import verify_job
from meshtrace.tracing.verifying.programs import Verifier
from meshtrace.worker.packing import pack
from meshtrace.worker.tasks import LoadFile, LoadPacked, Result, Task
from meshtrace.worker.workloads import Outline, Workload


@dataclass(frozen=True)
class Runner:
    settings: Settings
    progress: Progress
    #: Whether to compare numbers with a reference, and not only to trace.
    verifies: bool = False
    #: What to run for each workload of a target.
    variants: Callable[[Outline], list[Outline]] = field(default=lambda outline: [outline])
    #: Workloads that a file holds under an imported or second name, and that only ``::name`` runs.
    passed_over: list[tuple[Target, str]] = field(default_factory=list)

    def of_targets(
        self, targets: Sequence[Target]
    ) -> Iterator[tuple[Target, Trace] | MeshtraceError]:
        """What cannot be run gives its error in place of a trace, so that the others still run."""
        is_empty = True
        for target in targets:
            try:
                for run in self._runs_of(target):
                    is_empty = False
                    yield run if isinstance(run, UsageError) else (target, self._reviewed(run))
            except MeshtraceError as error:
                is_empty = False
                yield error
        if is_empty:
            raise UsageError("none of these files has a @meshtrace.program or a meshtrace.job")

    def of_workload(self, workload: Workload) -> Trace:
        return self._reviewed(self.run_of(workload))

    def run_of(self, workload: Workload) -> Run:
        outline = workload.outline()
        if outline.command is not None:
            return self._run_job(outline)
        with self._loader(
            LoadPacked(outline.name, pack(workload)), outline.name, outline.file, outline.network
        ) as loader:
            (run,) = self._runs(loader, [outline])
        if isinstance(run, UsageError):
            raise run
        return run

    @property
    def _is_real(self) -> bool:
        return self.verifies or self.settings.given.real

    def _reviewed(self, run: Run) -> Trace:
        if run.trace.backend == "inductor":
            expect_inductor()
        policies = self.settings.policies_for(run.trace.policy)
        trace = review(run.trace, policies, run.problems, run.lineages)
        if self.verifies:
            return trace
        return with_memory_checked(trace, policies, run.tapes, self.settings.hardware)

    def _measuring(self, outline: Outline) -> Outline:
        """Only an estimate and a budget of memory pay for a tape."""
        budgets = self.settings.policies_for(outline.policy).memory_budgets
        return replace(outline, measures=bool(budgets or self.settings.hardware))

    def _loader(self, task: Task[Result], label: str, file: str, network: bool) -> Loader[Result]:
        return Loader(
            task,
            label=label,
            progress=self.progress,
            for_real_ranks=self._is_real,
            imports=opening_imports(file),
            network=network,
            keeps_saved_programs=True,
        )

    def _runs_of(self, target: Target) -> Iterator[Run | UsageError]:
        path, overrides = target.path, self.settings.given.overrides
        if target.job is not None:
            yield from self._runs(
                None, self.variants(target.job.with_options(**overrides).outline())
            )
            return
        if target.is_saved:
            if self._is_real:
                what = "verify" if self.verifies else "--real"
                raise UsageError(f"{path}: {what} runs a program, and this is a saved trace")
            if overrides:
                raise UsageError(f"--{next(iter(overrides))} cannot change the saved {path}")
            yield from map(Run, self._saved(target))
            return
        load, network = LoadFile(path, target.name, overrides), "network" in overrides
        with self._loader(load, str(path), str(path), network) as loader:
            outlines, other_names = loader.result
            self.passed_over.extend((target, name) for name in other_names)
            if not outlines and not target.optional:
                raise UsageError(
                    f"{path} has no program. Decorate a top-level function of the mesh "
                    'with @meshtrace.program(mesh={"tp": 2}). If it is a training script, give '
                    f"its command: meshtrace trace -- torchrun --nproc-per-node 8 {path}"
                )
            yield from self._runs(loader, [n for each in outlines for n in self.variants(each)])

    def _saved(self, target: Target) -> list[Trace]:
        traces, hardware = target.saved(), self.settings.hardware
        for trace in traces if hardware else ():
            if hardware and hardware.name != (trace.estimate and trace.estimate.hardware):
                raise UsageError(
                    f"{target.path} holds no estimate of {trace.program} on {hardware.name}, and "
                    "a saved trace has no ops to make one from. Give the program or the job."
                )
        return traces

    def _runs(
        self, loader: Loader[Any] | None, outlines: Sequence[Outline]
    ) -> Iterator[Run | UsageError]:
        """A job starts from a process of its own, so it needs no loader."""
        for is_job, alike in itertools.groupby(outlines, lambda each: each.command is not None):
            if not is_job and loader is not None:
                yield from self._run_programs(loader, list(alike))
                continue
            for outline in alike:
                try:
                    yield self._run_job(outline)
                except UsageError as error:
                    yield error

    def _run_job(self, outline: Outline) -> Run:
        settings = self.settings
        if not self._is_real:
            timeout = settings.timeout or fake_ranks.DEFAULT_TIMEOUT
            return trace_job(self._measuring(outline), settings.ranks, timeout, self.progress)
        jobs = RealJobs(
            check_agreement, settings.timeout or real_ranks.DEFAULT_TIMEOUT, self.progress
        )
        if self.verifies:
            return verify_job(jobs, outline, settings.backend, settings.tolerance)
        assert outline.command is not None
        with jobs.opened(outline, outline.command) as job:
            return job.trace()

    def _run_programs(
        self, loader: Loader[Any], outlines: Sequence[Outline]
    ) -> Iterator[Run | UsageError]:
        settings = self.settings
        if not self._is_real:
            outlines = list(map(self._measuring, outlines))
            how = (settings.ranks, settings.timeout or fake_ranks.DEFAULT_TIMEOUT, self.progress)
            runs = fake_ranks.trace_on_fake_ranks(loader, outlines, *how)
            for outline, run in zip(outlines, runs, strict=True):
                try:
                    is_final = isinstance(run, UsageError) or not needs_linked_ranks(run)
                    yield run if is_final else trace_on_linked_ranks(loader, outline, *how)
                except StoppedByFence as error:
                    yield error
            return
        timeout = settings.timeout or real_ranks.DEFAULT_TIMEOUT
        ranks = real_ranks.RealRanks(loader, check_agreement, timeout, self.progress)
        verifier = Verifier(ranks, settings.backend, settings.tolerance)
        for outline in outlines:
            try:
                yield verifier.verify(outline) if self.verifies else ranks.trace(outline)
            except UsageError as error:
                yield error
