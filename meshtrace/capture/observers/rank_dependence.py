"""The ranks that could differ because the code asks for its rank, or makes groups for some."""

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
        return self._reads.watching()

    def building(self) -> AbstractContextManager[None]:
        return together(self._reads.watching_environment(), self._reads.watching_new_groups())

    def finish(self) -> None:
        reads, notes = self._reads, self.stream.notes
        notes.rank_read = next(iter(reads.sources), None)
        for group in reads.groups:
            notes.axes_read += self.stream.groups.axes_reached(group)
        # Groups that divide the whole world evenly, as a flattened mesh's do, set no rank apart.
        counts, world_size = Counter(map(len, reads.made)), self.stream.mesh.size()
        notes.other_ranks += (
            ranks[0] for ranks in reads.made if len(ranks) * counts[len(ranks)] % world_size
        )
