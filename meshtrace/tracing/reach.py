"""How far a job's loop was followed, and what went wrong in its later steps."""

import dataclasses
from collections.abc import Sequence

import msgspec

from meshtrace.ir import Finding, Trace
from meshtrace.ir.traces import Reached
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.failures.problems import RanksFailed, failed_alike
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.results import Run


def with_reach(trace: Trace, run: Run, hangs: Sequence[Finding] = ()) -> Trace:
    """``hangs`` are those of later steps. Simulated ranks get past them, and real ones do not."""
    if run.steps is None or not run.results:
        return trace
    followed = run.reports(Followed)
    steps = [each.steps for each in run.results.values()]
    steps += (each.left_after or each.updates for each in followed.values())
    has_ended = len(run.results) == len(trace.traced_ranks) and all(
        followed[rank].has_ended if rank in followed else own.finished and not own.was_stopped
        for rank, own in run.results.items()
    )
    obstacles = [each.obstacle for each in followed.values()]
    obstacles += (_obstacle(each) for each in run.later_failures.values())
    if run.ran_out_of_time and any(each.left_after for each in followed.values()):
        obstacles.append("the time for following it was up")
    if not has_ended and any(each.has_joins and each.left_after for each in followed.values()):
        obstacles.append("under join(), its ranks could not leave the loop together")
    met = {each for own in followed.values() for each in own.met}
    failed = [followed[rank] for rank in run.later_failures if rank in followed]
    last = min((each.left_after or each.updates for each in failed), default=max(steps))
    if hangs:
        stuck = (each.call.step for hang in hangs for each in hang.stuck if each.call)
        last, has_ended = min((last, *filter(None, stuck))), False
    if hangs or last < max(steps):  # The other ranks would have waited for that one.
        met = {each for each in met if each.step is not None and each.step <= last}
    return msgspec.structs.replace(
        trace,
        reached=Reached(last, has_ended),
        met=tuple(sorted(met, key=lambda each: (each.step is None, each.step, each.what))),
        skipped_stages=next(filter(None, (e.skipped_stages for e in followed.values())), None),
        stopped_by=next(filter(None, obstacles), None),
    )


def _obstacle(failure: Failure) -> str | None:
    """Return why a rank has stopped, unless it is by an exception of the script's."""
    if failure.kind == "raised":
        return None
    where, cause = f" at {failure.source}" if failure.source else "", failure.cause.split("\n")[0]
    return {
        "fenced": f"the fence stopped a rank that {cause}",
        "lacks": f"the script needs {cause}{where}",
        "died": f"a rank {cause}",
        "timed out": f"a rank was still running{where} after {cause}",
    }.get(failure.kind, f"meshtrace could not go on{where}: {cause}")


def later_failures(run: Run) -> Sequence[RanksFailed]:
    """Return the exceptions in later steps that the real job would raise too."""
    followed = run.reports(Followed)
    failures = {
        rank: dataclasses.replace(failure, advice=_with_when(failure.advice, own))
        for rank, failure in run.later_failures.items()
        if failure.kind == "raised" and (own := followed.get(rank)) and not own.obstacle
    }
    return failed_alike(failures, run.trace.source)


def _with_when(advice: str | None, followed: Followed) -> str:
    when = "after the loop" if followed.left_after else f"after step {followed.updates:,}"
    return " ".join(filter(None, [f"This happens {when}.", advice]))
