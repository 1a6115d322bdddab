"""Joining what the ranks of a job sent back, be they fake or real."""

import dataclasses
from collections.abc import Mapping

import msgspec

from meshtrace.errors import UsageError
from meshtrace.ir import Collective
from meshtrace.ir.layout import Layout
from meshtrace.ir.notation import place_of
from meshtrace.ir.traces import JOB_GOLDEN_FORMAT
from meshtrace.ir.words import plural
from meshtrace.tracing.runs import Run, assemble
from meshtrace.worker.failures import Failure
from meshtrace.worker.tasks import JobFacts, RankTrace
from meshtrace.worker.workloads import Outline

#: So many elements may be reduced in every step, and logged only in a later one than is traced.
_LARGEST_METRIC = 16


def facts_of(result: RankTrace) -> JobFacts:
    assert result.job is not None
    return result.job


def require_training(
    name: str, results: Mapping[int, RankTrace], failed: Mapping[int, Failure]
) -> None:
    """A script that cannot be traced at all is bad input, and no finding about a job."""
    failures = [failure for _, failure in sorted(failed.items())]
    finished = [facts_of(result) for result in results.values() if result.finished]
    if failures and not finished and all(failure.kind == "refused" for failure in failures):
        raise UsageError(f"{name}: {failures[0].cause}")
    if (
        failures
        or len(finished) < len(results)
        or any(f.steps and f.made_a_group for f in finished)
    ):
        return
    if not any(facts.made_a_group for facts in finished):
        steps = max(facts.steps for facts in finished)
        how = f"took {plural(steps, 'step')}" if steps else "ended"
        raise UsageError(
            f"{name}: the script {how} without making a process group, so it has no collectives. "
            "It must call init_process_group or init_device_mesh; check its arguments."
        )
    backwards = max(facts.backwards for facts in finished)
    how = "was stopped" if any(facts.was_stopped for facts in finished) else "ended"
    raise UsageError(
        f"{name}: the script never took an optimizer step; it {how} after "
        f"{plural(backwards, 'backward call')}. A step is a backward, and then step() of a "
        "torch.optim.Optimizer."
    )


def assembled(
    outline: Outline, results: Mapping[int, RankTrace], failures: Mapping[int, Failure]
) -> Run:
    results = dict(sorted(results.items()))
    first = facts_of(next(iter(results.values()))) if results else None
    if first is not None:
        outline = dataclasses.replace(outline, mesh=first.mesh)
        results = {rank: _on_mesh(first, rank, result) for rank, result in results.items()}
    run = assemble(outline, _with_logging_excused(results), failures)
    trace = msgspec.structs.replace(
        run.trace, golden_format=JOB_GOLDEN_FORMAT, mesh_ranks=first and first.mesh_ranks
    )
    return dataclasses.replace(run, trace=trace)


def _on_mesh(first: JobFacts, rank: int, result: RankTrace) -> RankTrace:
    """A rank with another mesh than the first rank's lists its groups by their members."""
    own = facts_of(result)
    if (list(own.mesh.items()), own.mesh_ranks) == (list(first.mesh.items()), first.mesh_ranks):
        return result
    layout = Layout(own.mesh, own.mesh_ranks)

    def listed(call: Collective) -> Collective:
        return msgspec.structs.replace(call, axes=(), layout=None, ranks=layout.members(call, rank))

    return dataclasses.replace(result, collectives=tuple(map(listed, result.collectives)))


def _with_logging_excused(results: Mapping[int, RankTrace]) -> dict[int, RankTrace]:
    """A result is no waste if any rank reads it in any step, or if it is as small as a metric."""
    read = {place_of(c) for result in results.values() for c in result.collectives if not c.unused}

    def judged(call: Collective) -> Collective:
        is_excused = call.unused and (
            place_of(call) in read or sum(t.numel or 0 for t in call.inputs) <= _LARGEST_METRIC
        )
        return msgspec.structs.replace(call, unused=False) if is_excused else call

    return {
        rank: dataclasses.replace(result, collectives=tuple(map(judged, result.collectives)))
        for rank, result in results.items()
    }
