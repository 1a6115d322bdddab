"""Tells the chooser how a job's tests and groups part its ranks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from torch.utils.data import Sampler

from meshtrace._torch.rank_reads import RankReads
from meshtrace.capture.events import JobStepStarted
from meshtrace.tracing.choosing.rank_reads import odd_groups
from meshtrace.tracing.choosing.rank_sources import RankSources
from meshtrace.tracing.following.functions import Follower
from meshtrace.tracing.following.hooks import Hooks
from meshtrace.tracing.rank import Rank, RankObserver

_FEW = 4


class RankTests(RankObserver):
    _follower: Follower | None = None

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._groups = RankReads()

    @contextmanager
    def around_script(self) -> Iterator[None]:
        if not self.rank.spec.is_sample:
            yield
            return
        launch, number = self.rank.plan.launch, self.rank.number
        sources = RankSources(launch, number, self._groups.made)
        self._follower = follower = Follower(number, launch.world_size, sources)
        follower.marks.put("rank", sources.rank, Sampler)
        if len({start.arguments for start in launch.starts}) > 1:
            follower.marks.put("local_rank", sources.local_rank)
            follower.marks.put("rank", sources.rank)
        self._hooks = Hooks(follower)
        try:
            with self._groups.watching_new_groups(), self._hooks.everywhere():
                yield
        finally:
            self.report()  # A rank that has failed may only have lacked another's values.

    def on_step(self, event: JobStepStarted) -> None:
        if self._follower:
            self._follower.visits.clear()

    def stop(self) -> None:
        super().stop()
        if self._follower:
            self._hooks.stop()
            self._follower = None

    def report(self) -> None:
        if self._follower:
            self._hooks.finish()
            hints, decisions = self.rank.hints, self._follower.decisions
            hints.decisions, hints.unsettled = decisions.summary(), decisions.unsettled
            hints.groups_to_join = _by_kind(odd_groups(self._groups.made, self._follower.world))


def _by_kind(groups: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Join many groups of one size, such as the two ends of each pipeline. One stands for all."""
    by_size = defaultdict(list)
    for members in groups:
        by_size[len(members)].append(tuple(members))
    joined = (each if len(each) <= _FEW else [tuple(chain(*each))] for each in by_size.values())
    return list(chain(*joined))
