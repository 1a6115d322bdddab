"""The ranks that could differ because the code asks for its rank, or makes groups for some."""

import math
from collections import Counter
from contextlib import AbstractContextManager

from meshtrace._torch.patching import together
from meshtrace._torch.rank_reads import RankReads
from meshtrace.capture.stream import Observer, Stream


class RankDependence(Observer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._reads = RankReads()

    def installed(self) -> AbstractContextManager[None]:
        reads = self._reads
        return together(
            reads.watching(),
            reads.watching_environment(),
            reads.watching_new_groups(),
            reads.watching_shards(),
        )

    def finish(self) -> None:
        reads, notes = self._reads, self.stream.notes
        notes.rank_read = next(iter(reads.sources), None)
        groups = self.stream.groups
        for group in reads.groups:
            notes.axes_read += groups.sizes if group is None else groups.axes_reached(group)
        for group in reads.member_lists:
            notes.axes_read += groups.sizes.keys() - set(groups.axes_reached(group))
        # Groups that divide the whole world evenly, as a flattened mesh's do, set no rank apart.
        counts, world_size = Counter(map(len, reads.made)), math.prod(groups.sizes.values())
        notes.other_ranks += (
            ranks[0] for ranks in reads.made if len(ranks) * counts[len(ranks)] % world_size
        )
        notes.other_ranks += (ranks[0] for ranks in reads.made_by_user if ranks)
