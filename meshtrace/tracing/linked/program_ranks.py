"""Tracing a program again on linked ranks, after it has failed for lack of values or of peers."""

from collections.abc import Mapping
from typing import Any

from meshtrace.tracing.choosing import AutoRanks, Ranks, RanksSampled, listed_ranks
from meshtrace.tracing.linked.team import Team
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.runs import RanksFailed, Run, assemble
from meshtrace.worker.tasks import RankTrace, Seat, TraceLinkedRank
from meshtrace.worker.workloads import Outline

#: Up to this size all ranks are traced, so that every value is exact.
_SMALL_WORLD = 4


def needs_linked_ranks(run: Run) -> bool:
    return any(isinstance(each, RanksFailed) and each.failure.needs_links for each in run.problems)


def trace_on_linked_ranks(
    loader: Loader[Any], outline: Outline, ranks: Ranks, timeout: float, progress: Progress
) -> Run:
    auto = AutoRanks(outline.mesh) if ranks == "auto" else None
    if auto is not None and outline.world_size <= _SMALL_WORLD:
        auto.chosen = dict.fromkeys(range(outline.world_size))
    first = tuple(auto.chosen if auto else listed_ranks(ranks, outline))

    def more(results: Mapping[int, RankTrace]) -> list[int]:
        if auto is None:
            return []
        added = [rank for result in results.values() for rank in auto.add(result)]
        return added or auto.add_partners(results)

    team = Team(
        loader,
        lambda rank: TraceLinkedRank(
            outline.name, Seat(outline.mesh, rank), first, outline.measures
        ),
        timeout,
        progress,
        outline,
    )
    outcome = team.run(first, more)
    results = {n: each for n, each in outcome.results.items() if auto or n in first}
    run = assemble(outline, results, outcome.failures)
    sampled = [RanksSampled(len(results), (), None)] * outcome.sampled
    return run.with_problems(*(auto.problems() if auto else ()) or sampled)
