"""Joining the stand-ins of a rank that exchanges values with its peers."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from meshtrace.capture.observers.provenance import Provenance
from meshtrace.capture.steps import Steps
from meshtrace.fence.views import ChangeFeed
from meshtrace.simulation.checkpoints import partial_checkpoints
from meshtrace.simulation.cuda.runtime import cuda_runtime
from meshtrace.simulation.launched_groups import LaunchedGroups
from meshtrace.simulation.linking.exchange import Exchange
from meshtrace.simulation.linking.groups import SharedStore, answering
from meshtrace.simulation.linking.letters import Absence
from meshtrace.simulation.linking.mailbox import Mailbox
from meshtrace.simulation.values.mode import ValuesMode
from meshtrace.worker import worlds
from meshtrace.worker.branches.alternatives import Alternatives
from meshtrace.worker.performing import Process
from meshtrace.worker.session import Session
from meshtrace.worker.tasks import RankTrace


class Link:
    def __init__(
        self,
        process: Process,
        rank: int,
        first_ranks: Sequence[int],
        give_up: Callable[[Absence], NoReturn],
        *,
        has_gpus: bool,
        keeps_weights: bool = False,
    ) -> None:
        """``give_up`` ends a rank that waits for a letter which will never come."""
        self._has_gpus, self._first_ranks = has_gpus, first_ranks
        assert process.fence is not None
        self.mailbox = Mailbox(process.send, process.receive, ChangeFeed(process.fence.view))
        self.groups = LaunchedGroups("fake", partial(SharedStore, self.mailbox), has_gpus=has_gpus)
        self.alternatives = Alternatives(process, self.mailbox, process.fence)
        self._values = ValuesMode(keeps_weights=keeps_weights)

        def give_up_unless_a_copy(absence: Absence) -> NoReturn:
            self.alternatives.abandon_copy()
            give_up(absence)

        self._exchange = Exchange(
            self._values, self.mailbox, rank, first_ranks, give_up_unless_a_copy
        )
        self._values.peers, self._values.reader = self._exchange, self.alternatives.read
        self._pipelines: list[tuple[int, ...]] = []

    def world(self, observers: worlds.Observers, *more: worlds.StandIn, gpus: int) -> worlds.World:
        links: list[worlds.StandIn] = [*more, partial(answering, self._exchange, self._pipelines)]
        links.append(partial(partial_checkpoints, lambda: self._exchange.heard))
        if self._has_gpus:
            links.append(lambda: cuda_runtime(gpus, self.steps.capturing))
        return worlds.linked((Steps, *observers), self._values, *links, has_gpus=self._has_gpus)

    def watched_by(self, session: Session) -> Session:
        self.steps = session.capture.observer(Steps)
        self.alternatives.follow(self.steps, session.capture.observer(Provenance))
        return session

    def stop_trying_values(self) -> None:
        self._values.reader = lambda values, tensors, origin: values

    def completed(
        self, trace: RankTrace, *, finished: bool = True, was_stopped: bool = False
    ) -> RankTrace:
        """With what other values would change, and the stages of its pipeline."""
        if finished:
            trace = self.alternatives.explored(trace, self._first_ranks, was_stopped=was_stopped)
        stages = [rank for ranks in self._pipelines if 0 in ranks for rank in ranks]
        return dataclasses.replace(
            trace,
            finished=finished,
            other_ranks=(*stages, *trace.other_ranks),
        )
