"""Tracing on fake ranks, which need no peer and so run one after another on each core."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from meshtrace.errors import UsageError
from meshtrace.tracing.choosing import AutoRanks, Ranks, listed_ranks
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader, cores
from meshtrace.tracing.processes.supervision import Rank, fence_error, give_up, poll
from meshtrace.tracing.runs import Run, assemble
from meshtrace.worker.failures import Failure
from meshtrace.worker.tasks import RankTrace, Seat, TraceRank
from meshtrace.worker.workloads import Outline

DEFAULT_TIMEOUT = 900.0


class _Tracing:
    """The ranks of one workload: those that are wanted, and those that are in."""

    def __init__(self, outline: Outline, ranks: Ranks) -> None:
        self.outline = outline
        self.auto = AutoRanks(outline.mesh) if ranks == "auto" else None
        self.wanted = list(self.auto.chosen if self.auto else listed_ranks(ranks, outline))
        self.results: dict[int, RankTrace] = {}
        self.failures: dict[int, Failure] = {}

    @property
    def done(self) -> int:
        return len(self.results) + len(self.failures)

    def take(self, number: int, rank: Rank[RankTrace]) -> list[int]:
        """Keep a rank's outcome, and return the ranks that are wanted as well now."""
        if rank.failure is not None:
            self.failures[number] = rank.failure
        elif rank.result is not None:
            self.results[number] = rank.result
        # More are chosen only once a round is in, so that it does not matter which was faster.
        if self.auto is None or self.done < len(self.wanted):
            return []
        seen = [self.results[each] for each in self.wanted if each in self.results]
        added = [more for result in seen for more in self.auto.add(result)]
        added = added or ([] if self.failures else self.auto.add_partners(self.results))
        self.wanted += added
        return added

    def run(self) -> Run | UsageError:
        if error := fence_error(self.outline.name, self.failures):
            return error
        run = assemble(self.outline, self.results, self.failures)
        return run.with_problems(*self.auto.problems()) if self.auto else run


def trace_on_fake_ranks(
    loader: Loader[Any],
    outlines: Sequence[Outline],
    ranks: Ranks,
    timeout: float,
    progress: Progress,
) -> Iterator[Run | UsageError]:
    """The run of each workload, in order. Ranks of later ones fill idle cores."""
    unfinished = deque(_Tracing(outline, ranks) for outline in outlines)
    queue = deque((tracing, number) for tracing in unfinished for number in tracing.wanted)
    running: dict[Rank[RankTrace], tuple[_Tracing, int]] = {}
    while unfinished:
        while queue and len(running) < cores():
            tracing, number = queue.popleft()
            outline = tracing.outline
            task = TraceRank(outline.name, Seat(outline.mesh, number), outline.measures)
            view = loader.new_team(network=outline.network)
            running[Rank(loader, task, view)] = (tracing, number)
        poll(running)
        for rank, (tracing, number) in list(running.items()):
            if not rank.done and time.monotonic() - rank.started > timeout:
                give_up([rank], timeout)
            if rank.done:
                del running[rank]
                rank.child.close()
                queue.extendleft((tracing, more) for more in reversed(tracing.take(number, rank)))
        if running:
            rank, (tracing, number) = next(iter(running.items()))
            count = f"{tracing.done} of {len(tracing.wanted)} ranks done"
            progress(f"{tracing.outline.name}: {count}; rank {number} is {rank.activity.text}")
        while unfinished and unfinished[0].done == len(unfinished[0].wanted):
            yield unfinished.popleft().run()
