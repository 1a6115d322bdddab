"""The commands that are a few lines each: ``trace``, ``verify``, ``merge`` and ``doctor``."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import meshtrace
from meshtrace._torch.version import check_version
from meshtrace.api.reviewing import review
from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import find_targets
from meshtrace.errors import MeshtraceError
from meshtrace.ir.trace_json import write_traces
from meshtrace.records.attempts import attempts
from meshtrace.records.merging import merge_records
from meshtrace.reports.results import (
    Diagnosed,
    FileChanged,
    Restarted,
    Result,
    TorchSupport,
    Traced,
)
from meshtrace.tracing.doctor import Doctor
from meshtrace.tracing.jobs import Job
from meshtrace.tracing.processes.client import Progress


def trace_target(
    target: str | Job, output: Path | None, settings: Settings, progress: Progress
) -> Iterator[Result]:
    traces, ran_all = [], True
    for each in Runner(settings, progress).of_targets(find_targets([target])):
        if isinstance(each, MeshtraceError):
            ran_all = False
            yield each
        else:
            traces.append(each[1] if settings.graphs else each[1].without_graphs())
            yield Traced(traces[-1], "schedule")
    if output is not None and ran_all:
        write_traces(traces, output)


def verify_targets(
    targets: Sequence[str | Job], settings: Settings, progress: Progress
) -> Iterator[Result]:
    for each in Runner(settings, progress, verifies=True).of_targets(find_targets(targets)):
        yield (
            each
            if isinstance(each, MeshtraceError)
            else Traced(each[1].without_graphs(), "verdict")
        )


def merge_folder(
    folder: Path, output: Path, settings: Settings, progress: Progress
) -> Iterator[Result]:
    trace, problems = merge_records(folder)
    trace = review(trace, settings.policies_for(trace.policy), problems)
    write_traces([trace], output)
    yield Traced(trace, "verdict")
    yield FileChanged(output)
    if later := list(attempts(folder).values())[1:]:
        yield Restarted([paths[0].parent for paths in later])


def diagnose_torch(settings: Settings, progress: Progress) -> Iterator[Result]:
    with Doctor(progress) as doctor:
        yield TorchSupport(meshtrace.__version__, doctor.result, check_version(doctor.result))
        yield from map(Diagnosed, doctor.diagnoses())
