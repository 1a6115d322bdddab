"""The ranks that could differ because the code asks for its rank, or makes groups for some."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager

from meshtrace._torch.patching import together
from meshtrace._torch.rank_reads import RankReads
from meshtrace.tracing.rank import Rank, RankObserver


class RankDependence(RankObserver):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._reads = RankReads()

    def installed(self) -> AbstractContextManager[None]:
        reads = self._reads
        return together(
            reads.watching(),
            reads.watching_environment(),
            reads.watching_new_groups(),
            # Without weights, what depends on a float is found by trying other values.
            reads.watching_shards(of_floats=self.stream.has_weights),
        )

    def finish(self) -> None:
        reads, hints = self._reads, self.rank.hints
        hints.rank_read = hints.rank_read or next(iter(reads.sources), None)
        groups = self.stream.groups
        for group in reads.groups:
            hints.axes_read += groups.sizes if group is None else groups.axes_reached(group)
        for group in reads.member_lists:
            hints.axes_read += groups.sizes.keys() - set(groups.axes_reached(group))
        hints.other_ranks += (
            ranks[0] for ranks in odd_groups(reads.made, math.prod(groups.sizes.values()))
        )
        hints.other_ranks += (ranks[0] for ranks in reads.made_by_user if ranks)


def odd_groups(groups: Sequence[Sequence[int]], world_size: int) -> list[Sequence[int]]:
    """Return the groups that set ranks apart. Those that divide the world evenly do not."""
    counts = Counter(map(len, groups))
    return [ranks for ranks in groups if len(ranks) * counts[len(ranks)] % world_size]
