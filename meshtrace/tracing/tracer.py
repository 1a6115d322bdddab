"""Trace programs: choose ranks, run them side by side, and join what they saw."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from meshtrace.ir import Trace
from meshtrace.ir.finding import merge_findings
from meshtrace.ir.trace import merge_graphs, merge_schedules
from meshtrace.tracing.choosing import AutoRanks
from meshtrace.tracing.processes.client import Job, Progress, cores
from meshtrace.tracing.processes.supervision import Failure, Rank, failure_findings, poll
from meshtrace.tracing.program import Outline, Ranks, choose_ranks
from meshtrace.tracing.rank_trace import RankTrace
from meshtrace.tracing.user_code import source_name

DEFAULT_TIMEOUT = 900.0


@dataclass
class _Work:
    outline: Outline
    ranks: list[int]
    auto: AutoRanks | None
    outcomes: dict[int, RankTrace | Failure] = field(default_factory=dict)

    @classmethod
    def of(cls, outline: Outline, ranks: Ranks) -> "_Work":
        if ranks != "auto":
            return cls(outline, choose_ranks(ranks, outline.world_size), None)
        auto = AutoRanks(outline.mesh)
        return cls(outline, list(auto.chosen), auto)

    def more_ranks(self) -> list[int]:
        """Once a round is in, so that the choice does not depend on which rank was faster."""
        if self.auto is None or len(self.outcomes) < len(self.ranks):
            return []
        seen = (self.outcomes[number] for number in self.ranks)
        added = [
            rank for each in seen if isinstance(each, RankTrace) for rank in self.auto.add(each)
        ]
        self.ranks += added
        return added


def trace_on_fake_ranks(
    job: Job, outlines: Sequence[Outline], ranks: Ranks, timeout: float, progress: Progress
) -> Iterator[Trace]:
    """The trace of each program, in order. Ranks of later programs fill idle cores."""
    unfinished = deque(_Work.of(outline, ranks) for outline in outlines)
    queue = deque((work, number) for work in unfinished for number in work.ranks)
    running: dict[Rank, tuple[_Work, int]] = {}
    while unfinished:
        while queue and len(running) < cores():
            work, number = queue.popleft()
            task = "meshtrace.tracing.rank:trace_fake_rank"
            running[Rank(job, task, work.outline.name, number)] = (work, number)
        poll(running)
        for rank, (work, number) in list(running.items()):
            if not rank.done and time.monotonic() - rank.started > timeout:
                rank.give_up(timeout)
            if rank.done:
                del running[rank]
                rank.child.close()
                work.outcomes[number] = decode_outcome(rank.outcome)
                queue.extendleft((work, more) for more in reversed(work.more_ranks()))
        if running:
            rank, (work, number) = next(iter(running.items()))
            count = f"{len(work.outcomes)} of {len(work.ranks)} ranks done"
            progress(f"{work.outline.name}: {count}; rank {number} is {rank.activity}")
        while unfinished and len(unfinished[0].outcomes) == len(unfinished[0].ranks):
            work = unfinished.popleft()
            yield assemble(work.outline, work.outcomes).with_findings(
                work.auto.findings() if work.auto else ()
            )


def decode_outcome(outcome: bytes | Failure) -> RankTrace | Failure:
    return outcome if isinstance(outcome, Failure) else msgspec.json.decode(outcome, type=RankTrace)


def assemble(outline: Outline, outcomes: dict[int, RankTrace | Failure]) -> Trace:
    source = source_name(outline.file, outline.line)
    seen = {n: o for n, o in sorted(outcomes.items()) if isinstance(o, RankTrace)}
    return Trace(
        program=outline.name,
        origin=outline.origin,
        source=source,
        torch=next((rank.torch for rank in seen.values()), None),
        mesh=outline.mesh,
        traced_ranks=tuple(sorted(outcomes)),
        policy=outline.policy,
        schedules=tuple(
            msgspec.structs.replace(schedule, modules=seen[schedule.ranks[0]].modules)
            for schedule in merge_schedules({n: rank.collectives for n, rank in seen.items()})
        ),
        findings=merge_findings(
            [
                *failure_findings(outcomes, source),
                *(
                    msgspec.structs.replace(finding, ranks=(number,))
                    for number, rank in seen.items()
                    for finding in rank.findings
                ),
            ]
        ),
        graphs=merge_graphs(graph for rank in seen.values() for graph in rank.graphs),
    )
