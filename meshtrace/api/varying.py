"""``meshtrace estimate --vary``: one job with each of several values of its own flags."""

import dataclasses
from collections import deque
from collections.abc import Sequence

import msgspec

from meshtrace.api.running import Runner
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.estimating.varying import (
    Hopeless,
    Values,
    filled,
    parse_choices,
    variants_of,
    why_hopeless,
)
from meshtrace.ir import Finding, Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Estimate, fullest
from meshtrace.ir.layout import WORLD_AXIS
from meshtrace.tracing.processes.loaders import cores
from meshtrace.workloads.jobs import Job


def varied_traces(
    runner: Runner, targets: Sequence[str | Job], flags: Sequence[str]
) -> list[Trace]:
    """Return a trace for each set of values. One that could not be run has only a finding."""
    if len(targets) != 1 or not isinstance(job := targets[0], Job):
        raise UsageError("--vary fills in one command, which goes after `--`")
    job = job.with_options(**runner.settings.given.overrides)
    waiting = deque(variants_of(parse_choices(flags), job.command))
    count, traces, errors = len(waiting), list[Trace](), list[MeshtraceError]()
    measured: list[tuple[Values, Estimate]] = []
    say = runner.progress
    runner = dataclasses.replace(
        runner, progress=lambda text: say(f"{len(traces)} of {count} runs done; {text}")
    )

    def is_skipped(values: Values) -> bool:
        if why := why_hopeless(values, measured):
            traces.append(_without_a_run(job, values, "out-of-memory", _words_for(why)))
        return why is not None

    while waiting:
        batch: dict[Job, Values] = {}
        while waiting and len(batch) < max(cores() // 2, 2):
            if not is_skipped(values := waiting.popleft()):
                batch[job.with_options(command=filled(job.command, values))] = values
        for values, outcome in zip(batch.values(), runner.of_jobs(batch), strict=True):
            if is_skipped(values):  # So the table does not depend on how many ran at once.
                continue
            if isinstance(outcome, MeshtraceError):
                errors.append(outcome)
                outcome = _without_a_run(job, values, "rank-failed", str(outcome))
            traces.append(msgspec.structs.replace(outcome, graphs=None))
            measured += [(values, outcome.estimate)] if outcome.estimate else []
    if len(errors) == count:
        raise errors[0]
    return traces


def _words_for(why: Hopeless) -> str:
    needed = format_bytes(fullest(why.estimate.ranks).needed_bytes)
    return (
        f"skipped: memory grows with {why.name}, and {why.name}={why.value} already needs {needed}"
    )


def _without_a_run(job: Job, values: Values, code: str, message: str) -> Trace:
    facts = {"mesh": {WORLD_AXIS: 1}, "traced_ranks": (), "schedules": (), "varied": values}
    return Trace(program=job.name, findings=(Finding.of(code, message),), **facts)  # type: ignore[arg-type]
