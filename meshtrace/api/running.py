"""From targets or a workload object to reviewed traces."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import msgspec

from meshtrace.api import observers
from meshtrace.api.previews import Previews
from meshtrace.api.reviewing import review, with_memory_checked
from meshtrace.api.settings import Settings
from meshtrace.api.targets import Target
from meshtrace.errors import LacksPackage, MeshtraceError, UsageError
from meshtrace.graph_checks.budgets.code_places import CodePlaces
from meshtrace.graph_checks.budgets.named_files import check_named_files
from meshtrace.graph_checks.hangs.agreement import check_agreement
from meshtrace.ir import Trace
from meshtrace.ir.finding import findings_of
from meshtrace.loop_checks.branches.outcomes import LaterReads, common_trend
from meshtrace.loop_checks.data.batches import Batches
from meshtrace.machine.gpu.building import device_library
from meshtrace.tracing.assembly import require_steps, unfollowed
from meshtrace.tracing.notes import print_note
from meshtrace.tracing.plans import Plan
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.servers import expect_inductor
from meshtrace.tracing.results import Run
from meshtrace.tracing.supervisor import Supervisor
from meshtrace.verifying.verifier import Verifier
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.starting import file_loader, launched, program_loader
from meshtrace.workloads.workload import Outline, Workload


@dataclass(frozen=True)
class Runner:
    settings: Settings
    progress: Progress
    #: Whether to compare numbers with a reference, and not only to trace.
    verifies: bool = False
    #: Whether to make the text of graphs even if the settings ask for none.
    keeps_graphs: bool = True
    #: What to run for each workload of a target.
    variants: Callable[[Outline], list[Outline]] = field(default=lambda outline: [outline])
    #: Workloads that a file holds under an imported or second name, and that only ``::name`` runs.
    passed_over: list[tuple[Target, str]] = field(default_factory=list)

    def of_targets(
        self, targets: Sequence[Target]
    ) -> Iterator[tuple[Target, Trace] | MeshtraceError]:
        """Yield each trace. What cannot be run yields its error, so that the others still run."""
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

    def of_jobs(self, jobs: Mapping[Job, dict[str, str]]) -> list[Trace | MeshtraceError]:
        """Run jobs side by side. Each comes with the values that ``--vary`` has given it."""
        outlines, started = {job: job._outline() for job in jobs}, {}
        runs: dict[Job, Run | MeshtraceError] = {}
        with ExitStack() as stack:
            for job, outline in outlines.items():
                assert outline.command is not None
                try:
                    ranks = launched(outline.command, self._plan(outline), self.progress)
                    started[job] = stack.enter_context(ranks)
                except MeshtraceError as error:
                    runs[job] = error
            runs |= zip(started, self._supervisor.run_all(list(started.values())), strict=True)

        def outcome(job: Job) -> Trace | MeshtraceError:
            try:
                if isinstance(run := runs[job], LacksPackage):
                    run = self._run(outlines[job], None)
                elif isinstance(run, MeshtraceError):
                    return run
                else:
                    run = require_steps(started[job][1], run)
            except MeshtraceError as error:
                return error
            trace = msgspec.structs.replace(run.trace, varied=jobs[job])
            return self._reviewed(dataclasses.replace(run, trace=trace))

        return list(map(outcome, jobs))

    def run_of(self, workload: Workload) -> Run:
        outline = workload._outline()
        if outline.command is not None:
            return self._run(outline, None)
        with program_loader(workload, outline.plan, self.progress) as loader:
            return self._run(outline, loader)

    @property
    def _supervisor(self) -> Supervisor:
        settings = self.settings
        given = (self.progress, settings.timeout, settings.ranks, check_agreement)
        return Supervisor(*given, preview=Previews(settings).show)

    @property
    def _overlaps(self) -> bool:
        return not self.verifies

    def _runs_of(self, target: Target) -> Iterator[Run | UsageError]:
        path, overrides = target.path, self.settings.given.overrides
        if target.job is not None:
            yield from self._runs([target.job.with_options(**overrides)._outline()], None)
        elif target.is_saved:
            yield from map(Run, self._saved(target))
        else:
            with file_loader(path, target.name, overrides, self.progress) as loader:
                outlines, other_names = loader.result
                self.passed_over.extend((target, name) for name in other_names)
                if not outlines and not target.optional:
                    raise UsageError(
                        f"{path} has no program. Decorate a top-level function of the mesh "
                        'with @meshtrace.program(mesh={"tp": 2}). If it is a training script, give '
                        f"its command: meshtrace trace -- torchrun --nproc-per-node 8 {path}"
                    )
                yield from self._runs(outlines, loader)

    def _runs(
        self, outlines: Sequence[Outline], loader: Loader | None
    ) -> Iterator[Run | UsageError]:
        """Yield the run of each workload, in order.

        Traces that fork from the file's own loader overlap. All else runs one at a time.
        """
        variants = [each for outline in outlines for each in self.variants(outline)]
        for overlap, alike in itertools.groupby(variants, lambda each: each.command is None):
            if overlap and loader and self._overlaps:
                programs = list(alike)
                runs = self._supervisor.run_all([(loader, self._plan(each)) for each in programs])
                for outline, run in zip(programs, runs, strict=True):
                    yield self._tried(outline, loader) if isinstance(run, LacksPackage) else run
            else:
                yield from (self._tried(outline, loader) for outline in alike)

    def _tried(self, outline: Outline, loader: Loader | None) -> Run | UsageError:
        try:
            return self._run(outline, loader)
        except UsageError as error:
            return error

    def _run(self, outline: Outline, loader: Loader | None) -> Run:
        """Run a workload. If it fails for want of a CUDA package, run it again with a stand-in."""
        try:
            return self._run_once(outline, loader)
        except LacksPackage as lack:
            if (package := lack.package) in outline.plan.machine.packages:
                raise UsageError(f"{outline.plan.name} does not accept our {package}") from None
        print_note(
            f"{outline.plan.name} needs {package}, which is not installed, and gets a stand-in"
        )
        return self._run(outline.with_package(package), loader)

    def _run_once(self, outline: Outline, loader: Loader | None) -> Run:
        with ExitStack() as stack:

            def started(each: Outline) -> tuple[Loader, Plan]:
                if each.command is not None:
                    return stack.enter_context(
                        launched(each.command, self._plan(each), self.progress)
                    )
                assert loader is not None
                return loader, self._plan(each)

            ranks = started(outline)
            if not self.verifies:
                run = require_steps(ranks[1], self._supervisor.run(*ranks))
                return self._past_an_early_stop(run, *ranks)
            reference = started(outline.reference) if outline.reference else None
            tolerance = self.settings.tolerance.or_else(outline.tolerance)
            verifier = Verifier(
                self._supervisor, self.settings.backend, tolerance, ranks, reference
            )
            return verifier.verify()

    def _past_an_early_stop(self, run: Run, loader: Loader, plan: Plan) -> Run:
        """Run a job again with stand-ins that improve, if it has given up on constant ones."""
        reports = run.reports(LaterReads).values()
        trend = common_trend(reports)
        if trend is None or review(run, self.settings.policies_for(plan.policy)).errors:
            return run
        line = next(each.stops_at for each in reports if each.trend)
        print_note(
            f"{plan.name} stops early, since the stand-in at {line} never improves. "
            "Running it again with one that does."
        )
        watching = observers.with_trend(plan.observers, trend)
        supervisor = dataclasses.replace(self._supervisor, preview=lambda *_: None)
        return supervisor.run(loader, dataclasses.replace(plan, observers=watching))

    def _plan(self, outline: Outline) -> Plan:
        """Return the workload's plan, with the peers and the observers that the settings need."""
        plan, settings = self._with_gpus(outline.plan), self.settings
        policies = settings.policies_for(plan.policy)
        finding = observers.FINDING_CODE if policies.rules_with_files else ()
        if self.verifies:
            return dataclasses.replace(plan, observers=(*observers.VERIFYING, *finding)).on_gloo()
        graphs = observers.GRAPHS if settings.graphs or self.keeps_graphs else ()
        tracing = observers.ESTIMATING if settings.given.only_estimates else observers.TRACING
        plan = plan.watched_by(*tracing, *graphs, *finding)
        if settings.given.real:
            return plan.on_gloo()
        if settings.hardware or policies.memory_budgets:
            return dataclasses.replace(plan, observers=observers.measuring(plan.observers))
        return plan

    def _with_gpus(self, plan: Plan) -> Plan:
        if not plan.machine.has_gpus:
            return plan
        hardware, library = self.settings.hardware, device_library(self.progress)
        gpu = hardware.gpu if hardware else plan.machine.gpu
        machine = dataclasses.replace(plan.machine, gpu=gpu, device_library=library)
        return dataclasses.replace(plan, machine=machine)

    def _saved(self, target: Target) -> list[Trace]:
        path, given, hardware = target.path, self.settings.given, self.settings.hardware
        if self.verifies or given.real:
            what = "verify" if self.verifies else "--real"
            raise UsageError(f"{path}: {what} runs a program, and this is a saved trace")
        if given.overrides:
            raise UsageError(f"--{next(iter(given.overrides))} cannot change the saved {path}")
        traces = target.saved()
        for trace in traces:
            if hardware and hardware.name != (trace.estimate and trace.estimate.hardware):
                raise UsageError(
                    f"{path} holds no estimate of {trace.program} on {hardware.name}, and "
                    "a saved trace has no ops to make one from. Give the program or the job."
                )
        return traces

    def _reviewed(self, run: Run) -> Trace:
        if run.trace.backend == "inductor":
            expect_inductor()
        if note := unfollowed(run):
            print_note(note)
        if run.trace.world_size > 1 and any(e.is_made_up for e in run.reports(Batches).values()):
            print_note(
                f"stand-ins have chosen the samples of {run.trace.program}, so its ranks' batches "
                "are not compared"
            )
        policies = self.settings.policies_for(run.trace.policy)
        places, rules = run.reports(CodePlaces).values(), policies.rules_with_files
        misspelt = check_named_files(rules, run.trace, places, self.settings.project)
        trace = review(run, policies).with_findings(findings_of(misspelt))
        if self.verifies:
            return trace
        hardware, profile = self.settings.hardware, self.settings.profile
        return with_memory_checked(trace, policies, run, hardware, profile)
