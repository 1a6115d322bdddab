"""Joining the results of a plan's ranks into one Trace."""

from collections.abc import Mapping

import msgspec

from meshtrace.errors import UsageError
from meshtrace.ir import Collective, Trace
from meshtrace.ir.finding import merge_findings
from meshtrace.ir.layout import WORLD_AXIS, Layout
from meshtrace.ir.notation import place_of
from meshtrace.ir.traces import merge_graphs, merge_schedules
from meshtrace.ir.words import plural
from meshtrace.machine.specs import main_backend
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.failures.problems import RanksFailed, failed_alike
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.plans import Plan
from meshtrace.tracing.results import RankResult, Run

#: So many elements may be reduced in every step, and logged only in a later one than is traced.
_LARGEST_METRIC = 16


def assemble(plan: Plan, results: Mapping[int, RankResult], failures: Mapping[int, Failure]) -> Run:
    results = dict(sorted(results.items()))
    first = next(iter(results.values()), RankResult())
    calls = {n: calls_on_mesh_of(first, n, own, own.collectives) for n, own in results.items()}
    schedules = merge_schedules(
        _with_logging_excused(calls) if plan.steps else calls,
        unfinished={rank for rank, result in results.items() if not result.finished},
        steps={rank: result.steps for rank, result in results.items() if plan.steps},
    )
    trace = Trace(
        program=plan.name,
        origin=plan.origin,
        source=plan.source,
        policy=plan.policy,
        torch=first.torch,
        backend=main_backend(result.backend for result in results.values()),
        mesh=dict(first.mesh or plan.mesh or {WORLD_AXIS: plan.launch.world_size}),
        mesh_ranks=first.mesh_ranks,
        traced_ranks=tuple(sorted({*results, *failures})),
        schedules=tuple(
            msgspec.structs.replace(
                schedule,
                modules=results[schedule.ranks[0]].modules,
                disputed_axes=results[schedule.ranks[0]].disputed_axes,
            )
            for schedule in schedules
        ),
        findings=merge_findings(
            msgspec.structs.replace(finding, ranks=(rank,))
            for rank, result in results.items()
            for finding in result.findings
        ),
        graphs=merge_graphs(graph for result in results.values() for graph in result.graphs),
    )
    return Run(trace, tuple(failed_alike(failures, plan.source)), results, plan.steps)


def calls_on_mesh_of(
    first: RankResult | Followed,
    rank: int,
    own: RankResult | Followed,
    calls: tuple[Collective, ...],
) -> tuple[Collective, ...]:
    """Return a rank's calls. If its mesh is not the first rank's, they list their members."""
    if (list(own.mesh.items()), own.mesh_ranks) == (list(first.mesh.items()), first.mesh_ranks):
        return calls
    layout = Layout(own.mesh, own.mesh_ranks)
    return tuple(
        msgspec.structs.replace(call, axes=(), layout=None, ranks=layout.members(call, rank))
        for call in calls
    )


def _with_logging_excused(
    calls: Mapping[int, tuple[Collective, ...]],
) -> dict[int, tuple[Collective, ...]]:
    """Mark a result as used if any rank reads it in any step, or if it is as small as a metric."""
    read = {place_of(call) for own in calls.values() for call in own if not call.unused}

    def judged(call: Collective) -> Collective:
        is_excused = call.unused and (
            place_of(call) in read or sum(t.numel or 0 for t in call.inputs) <= _LARGEST_METRIC
        )
        return msgspec.structs.replace(call, unused=False) if is_excused else call

    return {rank: tuple(map(judged, own)) for rank, own in calls.items()}


def with_first_steps(trace: Trace, steps: int | None) -> Trace:
    """Return the trace without the steps past this number."""
    if steps is None or all((each.steps or 0) <= steps for each in trace.schedules):
        return trace
    owners = {rank: each for each in trace.schedules for rank in each.ranks}
    kept = {n: tuple(c for c in s.collectives if (c.step or 0) <= steps) for n, s in owners.items()}
    counts = {rank: min(each.steps or 0, steps) for rank, each in owners.items()}
    schedules = (
        msgspec.structs.replace(
            owners[each.ranks[0]], ranks=each.ranks, collectives=each.collectives, steps=each.steps
        )
        for each in merge_schedules(kept, steps=counts)
    )
    return msgspec.structs.replace(trace, schedules=tuple(schedules))


def require_steps(plan: Plan, run: Run) -> Run:
    """Raise if the plan's steps were to be detected, and the script has done nothing to trace.

    That is bad input, and no finding about a job.
    """
    failures = [each.failure for each in run.problems if isinstance(each, RanksFailed)]
    finished = [result for result in run.results.values() if result.finished]
    is_joined = plan.launch.world_size == 1 or any(each.made_a_group for each in finished)
    if plan.steps is None or (is_joined and any(each.steps for each in finished)):
        return run
    if failures and not finished and all(failure.kind == "refused" for failure in failures):
        raise UsageError(f"{plan.name}: {failures[0].cause}")
    if failures or not finished or len(finished) < len(run.results):
        return run
    if is_joined:
        raise UsageError(
            f"{plan.name}: the script has ended without calling a model or a collective"
        )
    steps = max(each.steps for each in finished)
    how = f"took {plural(steps, 'step')}" if steps else "ended"
    raise UsageError(
        f"{plan.name}: the script {how} without making a process group, so it has no "
        "collectives. It must call init_process_group or init_device_mesh; check its arguments."
    )


def unfollowed(run: Run) -> str | None:
    """Return a note if a job was stopped before it had made any update."""
    stopped = (
        each.steps for each in run.results.values() if each.was_stopped and not each.has_updates
    )
    if (passes := next(stopped, None)) is None:
        return None
    return (
        f"{run.trace.program} has not updated its weights in {passes:,} calls of its model, and "
        "was stopped there. Each call is a step. If it trains later, raise --steps past that."
    )
