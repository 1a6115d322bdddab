"""Which ranks ``ranks="auto"`` traces: the first, the last, and those that could differ."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from meshtrace.ir import Finding
from meshtrace.ir.layout import Layout
from meshtrace.tracing.rank_trace import RankTrace

MAX_AUTO_RANKS = 32


class AutoRanks:
    """Grows as ranks report, since a rank may ask what the others did not."""

    def __init__(self, mesh: Mapping[str, int]) -> None:
        self.layout = Layout(mesh)
        self.chosen = dict.fromkeys([0, self.layout.slice(tuple(mesh), 0)[-1]])
        self.sampled = False
        self._axes: set[str] = set()
        self._source: str | None = None

    def add(self, seen: RankTrace) -> list[int]:
        """The ranks to trace as well, given what one saw."""
        self._source = self._source or seen.rank_read
        grown = not self._axes.issuperset(seen.axes_read)
        self._axes.update(seen.axes_read)
        candidates = itertools.chain(self._varying() if grown else (), seen.other_ranks)
        added = []
        for rank in (rank for rank in candidates if rank not in self.chosen):
            if len(self.chosen) == MAX_AUTO_RANKS:
                self.sampled = True
                break
            self.chosen[rank] = None
            added.append(rank)
        return added

    def _varying(self) -> Iterator[int]:
        """Each axis by itself first, in turns and from both ends, so that a sample covers all."""
        axes = tuple(axis for axis in self.layout.mesh if axis in self._axes)
        lines = [_from_both_ends(self.layout.slice((axis,), 0)) for axis in reversed(axes)]
        yield from (r for turn in itertools.zip_longest(*lines) for r in turn if r is not None)
        yield from self.layout.slice(axes, 0)

    def findings(self) -> Iterable[Finding]:
        if self.sampled:
            axes = ", ".join(axis for axis in self.layout.mesh if axis in self._axes)
            why = f"asks for its position along {axes}" if axes else "has uneven shards or groups"
            message = (
                f"the program {why}, so more ranks could differ than the {MAX_AUTO_RANKS} that "
                "were traced\n  Use --ranks all, a list of ranks, or a smaller --mesh."
            )
            yield Finding.of("ranks-sampled", message, source=self._source)


def _from_both_ends(ranks: tuple[int, ...]) -> list[int]:
    return [ranks[0], ranks[-1], *ranks[1:-1]]
