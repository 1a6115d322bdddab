"""Ranks that failed, left no record, or were not all traced."""

import msgspec

from meshtrace.ir import Finding
from meshtrace.ir.notation import format_origin
from meshtrace.ir.words import format_ranks, name_ranks
from meshtrace.records.merging import CutShort, NoRecord
from meshtrace.reports.wording.base import word
from meshtrace.tracing.choosing import RanksSampled
from meshtrace.tracing.runs import RanksFailed
from meshtrace.worker.failures import Failure

_VERBS = {
    "refused": "failed: ",
    "raised": "raised ",
    "died": "",
    "timed out": "did not finish within ",
}


def what_happened(who: str, failure: Failure) -> list[str]:
    lines = [f"{who} {_VERBS[failure.kind]}{failure.cause}"]
    if failure.explanation:
        lines = [f"{who} failed: {failure.explanation}", f"  {failure.cause}"]
    if failure.detail and failure.kind != "raised":
        lines.append("  It was at:")
    lines += (f"  {line}" for line in failure.detail)
    if failure.advice:
        lines.append(f"  {failure.advice}")
    if (ended := failure.all_waited_for) is not None:
        absent = f"; these ended without joining it: {format_ranks(ended)}" if ended else ""
        lines.append(f"  It waits for a peer, as does every rank that is still running{absent}.")
    return lines


@word.register
def failed(problem: RanksFailed) -> Finding:
    failure = problem.failure
    lines = what_happened(name_ranks(problem.ranks) if problem.ranks else "the reference", failure)
    if not problem.ranks:
        lines.append("  Unless reference= is given, that is this program on a mesh of one rank.")
    code = "rank-timeout" if failure.kind == "timed out" else "rank-failed"
    finding = Finding.of(code, "\n".join(lines), ranks=problem.ranks, source=problem.source)
    return msgspec.structs.replace(finding, internals=failure.internals)


@word.register
def sampled(problem: RanksSampled) -> Finding:
    axes = ", ".join(problem.axes)
    why = f"asks for its position along {axes}" if axes else "has uneven shards or groups"
    subject, smaller = ("the program", "a smaller --mesh")
    if problem.is_job:
        subject, why, smaller = "the job", "has many kinds of rank", "fewer ranks in the command"
    message = (
        f"{subject} {why}, so more ranks could differ than the {problem.traced} that were traced"
        f"\n  Use --ranks all, a list of ranks, or {smaller}."
    )
    return Finding.of("ranks-sampled", message, source=problem.source)


@word.register
def no_record(problem: NoRecord) -> Finding:
    message = f"{name_ranks(problem.ranks)} left no record in {problem.folder}"
    return Finding.of("rank-failed", message, ranks=problem.ranks)


@word.register
def cut_short(problem: CutShort) -> Finding:
    lines = [f"{name_ranks(problem.ranks)} crashed, hung or was stopped inside the recorded block"]
    if last := problem.last:
        lines += [f"  last started: call {problem.started}, {last}", f"    {format_origin([last])}"]
    source = last.source if last else None
    return Finding.of("rank-failed", "\n".join(lines), ranks=problem.ranks, source=source)
