"""``meshtrace estimate``."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import find_targets
from meshtrace.api.varying import varied_traces
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.estimating.splits import splits_of
from meshtrace.ir import Trace
from meshtrace.ir.files import write_files
from meshtrace.ir.trace_json import write_traces
from meshtrace.reports.perfetto import perfetto_text
from meshtrace.reports.results import Compared, FileChanged, Result, Traced
from meshtrace.tracing.processes.children import Progress
from meshtrace.workloads.jobs import Job
from meshtrace.workloads.workload import Outline


@dataclass(frozen=True, kw_only=True)
class EstimateRequest:
    targets: Sequence[str | Job]
    sweep: bool = False
    vary: Sequence[str] = ()
    output: Path | None = None
    timeline: Path | None = None


def estimate_targets(
    request: EstimateRequest, settings: Settings, progress: Progress
) -> Iterator[Result]:
    if request.sweep and request.vary:
        raise UsageError("--sweep is for a program and --vary for a command; give one of them")
    runner, ran_all = Runner(settings, progress, keeps_graphs=False), True
    targets = [] if request.vary else find_targets(request.targets)
    traces = varied_traces(runner, request.targets, request.vary) if request.vary else []
    if request.sweep and any(target.is_saved for target in targets):
        raise UsageError("--sweep runs a program on other meshes, so it takes no saved trace")
    if settings.profile and any(target.is_saved for target in targets):
        raise UsageError("--calibrate estimates afresh, so it takes no saved trace")
    runner = replace(runner, variants=_splits) if request.sweep else runner
    for each in runner.of_targets(targets) if targets else ():
        if isinstance(each, MeshtraceError):
            ran_all = False
            yield each
        else:
            traces.append(each[1].without_graphs())
    if are_choices := bool(request.sweep or request.vary):
        traces.sort(key=_rank_by_throughput if request.vary else _rank)
    if len(traces) == 1 and not request.vary:
        yield Traced(traces[0], "estimate")
    elif traces:
        yield Compared(traces, are_choices)
    if request.output is not None and ran_all:
        write_traces(traces, request.output)
    if request.timeline is not None and any(trace.estimate for trace in traces):
        write_files({request.timeline: perfetto_text(traces)})
        yield FileChanged(request.timeline)


def _splits(outline: Outline) -> list[Outline]:
    plan = outline.plan
    if plan.mesh is None:
        raise UsageError(
            f"--sweep resizes a program's mesh, and the job {plan.name} makes its own. Use "
            "--vary on the flags of its command."
        )
    return [replace(outline, plan=plan.on_mesh(mesh)) for mesh in splits_of(plan.mesh)]


def _rank(trace: Trace) -> tuple[bool, float]:
    return bool(trace.errors), trace.estimate.step_seconds if trace.estimate else math.inf


def _rank_by_throughput(trace: Trace) -> tuple[bool, float, float]:
    each = trace.estimate
    rate = each and (each.tokens_per_second or each.samples_per_second or each.mfu)
    return bool(trace.errors), -(rate or 0), _rank(trace)[1]
