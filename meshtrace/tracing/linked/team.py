"""Running linked ranks: those that are chosen, and those that they turn out to need."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from meshtrace.errors import UsageError
from meshtrace.simulation.linking.letters import Absence
from meshtrace.tracing.choosing import MAX_AUTO_RANKS
from meshtrace.tracing.linked.post_office import PostOffice
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.processes.supervision import Rank, fence_error, give_up, poll
from meshtrace.tracing.processes.teams import RANK_BYTES, free_memory
from meshtrace.worker.failures import Failure
from meshtrace.worker.tasks import RankTrace, Task
from meshtrace.worker.workloads import Outline


@dataclass
class Outcome:
    results: dict[int, RankTrace] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    #: Whether a rank was wanted that there was no room for.
    sampled: bool = False


@dataclass
class Team:
    loader: Loader[Any]
    task: Callable[[int], Task[RankTrace]]
    timeout: float
    progress: Progress
    outline: Outline
    _ranks: dict[int, Rank[RankTrace]] = field(default_factory=dict)
    _office: PostOffice = field(default_factory=PostOffice)
    _time: float = field(default_factory=time.monotonic)
    _outcome: Outcome = field(default_factory=Outcome)

    def run(
        self, first: Sequence[int], more: Callable[[dict[int, RankTrace]], Iterable[int]]
    ) -> Outcome:
        """``more`` names further ranks once all so far are done, so that speed decides nothing."""
        if len(first) > (room := max(MAX_AUTO_RANKS, free_memory() // RANK_BYTES)):
            raise UsageError(
                f"{len(first):,} ranks would have to run at once, and this machine has room for "
                f"{room}. Choose fewer with --ranks."
            )
        self._most = len(first) + MAX_AUTO_RANKS if len(first) > MAX_AUTO_RANKS else MAX_AUTO_RANKS
        self._view = self.loader.new_team(network=self.outline.network)
        try:
            self._start(first)
            while self._running:
                self._serve()
                if not (self._running or self._outcome.failures):
                    self._start(more(dict(sorted(self._outcome.results.items()))))
        finally:
            for rank in self._ranks.values():
                rank.child.close()
        if error := fence_error(self.outline.name, self._outcome.failures):
            raise error
        return self._outcome

    @property
    def _running(self) -> dict[int, Rank[RankTrace]]:
        return {number: rank for number, rank in self._ranks.items() if not rank.child.is_closed}

    def _start(self, numbers: Iterable[int]) -> None:
        for number in (number for number in numbers if number not in self._ranks):
            if len(self._ranks) == self._most:
                self._outcome.sampled = True
            else:
                mail = partial(self._office.take, number)
                view = self._view.for_member() if self._view else None
                self._ranks[number] = Rank(self.loader, self.task(number), view, mail)

    def _serve(self) -> None:
        waiting = self._office.blocked()
        poll(self._running.values())
        before, self._time = self._time, time.monotonic()
        for number, rank in self._running.items():
            if number in waiting:  # That is another rank's time.
                rank.started += self._time - before
            if not rank.done and self._time - rank.started > self.timeout:
                give_up([rank], self.timeout)
            if rank.done:
                rank.child.close()
                if rank.failure is not None:
                    self._outcome.failures[number] = rank.failure
                elif rank.result is not None:
                    self._outcome.results[number] = rank.result
        self._start(self._office.wanted())
        for number, answer in self._office.answers(running := self._running, self._absence):
            with contextlib.suppress(OSError):  # That the rank has died shows at the next read.
                running[number].child.channel.send(answer)
        for number, rank in list(running.items())[:1]:
            count = f"{len(self._ranks) - len(running)} of {len(self._ranks)} ranks done"
            self.progress(f"{self.outline.name}: {count}; rank {number} is {rank.activity.text}")

    def _absence(self, number: int) -> Absence | None:
        if number not in self._ranks:
            return "untraced"
        if not self._ranks[number].done:
            return None
        result = self._outcome.results.get(number)
        return "stopped" if result and result.job and result.job.was_stopped else "ended"
