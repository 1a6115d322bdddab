"""Which ranks are traced. ``"auto"`` takes the first, the last, and those that could differ."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from meshtrace.errors import UsageError
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import Layout
from meshtrace.tracing.partners import partners
from meshtrace.worker.tasks import RankTrace
from meshtrace.worker.workloads import Outline

Ranks = Literal["auto", "all"] | Iterable[int]
MAX_AUTO_RANKS = 32


@dataclass(frozen=True, slots=True)
class RanksSampled(Problem):
    traced: int
    #: The axes along which the code asked for its position, and the first line that did.
    axes: tuple[str, ...]
    source: str | None
    is_job: bool = False


def listed_ranks(ranks: Ranks, outline: Outline) -> list[int]:
    world_size = outline.world_size
    if ranks == "all":
        return list(range(world_size))
    chosen = list(ranks) if isinstance(ranks, Iterable) and not isinstance(ranks, str) else []
    if not chosen or any(type(rank) is not int for rank in chosen):
        raise UsageError(f'ranks must be "auto", "all" or a list of ranks; got {ranks!r}')
    for rank in chosen:
        if not 0 <= rank < world_size:
            raise UsageError(f"rank {rank} is outside the mesh, which has 0 to {world_size - 1}")
    return sorted(set(chosen))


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
        return self._choose(itertools.chain(self._varying() if grown else (), seen.other_ranks))

    def add_partners(self, results: Mapping[int, RankTrace]) -> list[int]:
        return self._choose(partners(results, self.layout))

    def _choose(self, candidates: Iterable[int]) -> list[int]:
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

    def problems(self) -> list[RanksSampled]:
        axes = tuple(axis for axis in self.layout.mesh if axis in self._axes)
        return [RanksSampled(len(self.chosen), axes, self._source)] if self.sampled else []


def _from_both_ends(ranks: tuple[int, ...]) -> list[int]:
    return [ranks[0], ranks[-1], *ranks[1:-1]]
