"""The commands that are a few lines each: ``trace``, ``verify``, and ``merge``."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from meshtrace.api.reviewing import review
from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import find_targets
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.trace_json import read_traces, write_traces
from meshtrace.records.attempts import attempts
from meshtrace.records.flight.merging import merge_dumps
from meshtrace.records.merging import merge_records
from meshtrace.records.profiles.merging import merge_profiles, profiles_in
from meshtrace.reports.results import (
    FileChanged,
    Restarted,
    Result,
    Traced,
)
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.results import Run
from meshtrace.workloads.jobs import Job


def trace_target(
    target: str | Job, output: Path | None, settings: Settings, progress: Progress
) -> Iterator[Result]:
    traces, ran_all = [], True
    for each in Runner(settings, progress, keeps_graphs=False).of_targets(find_targets([target])):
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
    folder: Path, output: Path, against: Path | None, settings: Settings, progress: Progress
) -> Iterator[Result]:
    if against is not None and against.resolve() == output.resolve():
        raise UsageError(f"-o must not overwrite {against}, which --against reads")
    problems: Sequence[Problem] = ()
    has_other_files = folder.is_dir() and not attempts(folder)
    if has_other_files and against is None and (profiles := profiles_in(folder)):
        if output.resolve() in map(Path.resolve, profiles):
            raise UsageError(f"-o must not overwrite the profile {output}")
        trace = merge_profiles(folder, profiles, progress)
    elif has_other_files:
        trace, problems = merge_dumps(folder, _only_trace(against) if against else None, progress)
    elif against is not None and folder.is_dir():
        raise UsageError(
            f"--against is for flight-recorder dumps; the records in {folder} have their lines"
        )
    else:
        trace, problems = merge_records(folder)
    trace = review(Run(trace, tuple(problems)), settings.policies_for(trace.policy))
    write_traces([trace], output)
    yield Traced(trace, "verdict")
    yield FileChanged(output)
    if later := list(attempts(folder).values())[1:]:
        yield Restarted([paths[0].parent for paths in later])


def _only_trace(path: Path) -> Trace:
    first, *others = read_traces(path)
    if others:
        raise UsageError(f"--against takes one trace, and {path} has {len(others) + 1}")
    return first
