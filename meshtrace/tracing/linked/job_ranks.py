"""Tracing a job: which of its ranks run, and what is made of their results."""

import dataclasses
from collections.abc import Iterator, Mapping

from meshtrace.ir.layout import Layout
from meshtrace.tracing.choosing import Ranks, RanksSampled, listed_ranks
from meshtrace.tracing.job_results import assembled, facts_of, require_training
from meshtrace.tracing.linked.team import Team
from meshtrace.tracing.partners import partners
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.runs import Run
from meshtrace.worker.tasks import Launch, RankTrace, ReadLaunch, TraceJobRank
from meshtrace.worker.workloads import Outline

#: Their peers are traced anyway, or are all alike.
_SYMMETRIC = ("pipelining", "context_parallel")


def trace_job(outline: Outline, ranks: Ranks, timeout: float, progress: Progress) -> Run:
    command = outline.command
    assert command is not None
    with Loader(
        ReadLaunch(command),
        label=outline.name,
        progress=progress,
        for_real_ranks=False,
        env=command.env,
        network=outline.network,
    ) as loader:
        launch = loader.result
        outline = dataclasses.replace(outline, mesh={"world": launch.world_size})
        if not outline.file:
            outline = dataclasses.replace(outline, file=launch.script)
        first = tuple(_corners(launch) if ranks == "auto" else listed_ranks(ranks, outline))
        team = Team(
            loader,
            lambda rank: TraceJobRank(command, launch, rank, first, outline.measures),
            timeout,
            progress,
            outline,
        )
        outcome = team.run(first, _other_kinds if ranks == "auto" else lambda results: ())
    require_training(outline.name, outcome.results, outcome.failures)
    if ranks != "auto":  # The others ran only to send what these needed.
        outcome.results = {n: each for n, each in outcome.results.items() if n in first}
    run = assembled(outline, outcome.results, outcome.failures)
    sampled = RanksSampled(len(run.trace.traced_ranks), (), None, is_job=True)
    return run.with_problems(*[sampled] * outcome.sampled)


def _corners(launch: Launch) -> list[int]:
    """The first and the last rank of the first and the last host."""
    world, host = launch.world_size, launch.ranks_per_node
    step = host - 1 if 1 < host < world else 1
    ranks = range(world) if world <= 4 else (0, step, world - 1 - step, world - 1)
    return sorted(ranks)


def _other_kinds(results: Mapping[int, RankTrace]) -> Iterator[int]:
    """Also the peers of transfers, as long as following them finds new kinds of schedule."""
    seen, first = set(), facts_of(results[min(results)])
    yield from partners(results, Layout(first.mesh, first.mesh_ranks))
    for rank, result in results.items():
        yield from result.other_ranks
        facts = facts_of(result)
        kind = tuple((call.kind, call.source, call.inputs) for call in result.collectives)
        if kind in seen:
            continue
        seen.add(kind)
        layout = Layout(facts.mesh, facts.mesh_ranks)
        for call in result.collectives:
            if call.peer is not None and not (call.cause and call.cause.by in _SYMMETRIC):
                yield layout.members(call, rank)[call.peer]
