"""The pairs of traced ranks whose values are held against each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from meshtrace.ir import Trace
from meshtrace.ir.layout import Layout
from meshtrace.ir.lineage import Lineage
from meshtrace.loop_checks.replicas.fingerprints import LineagePair


@dataclass(frozen=True, eq=False)
class Pair:
    ours: Lineage
    theirs: Lineage
    #: Those along which the two ranks differ.
    axes: tuple[str, ...]

    @property
    def ranks(self) -> tuple[int, int]:
        return self.ours.rank, self.theirs.rank

    @cached_property
    def values(self) -> LineagePair:
        return LineagePair(self.ours.nodes, self.theirs.rank, self.theirs.nodes, self.ours.rank)

    @property
    def is_of_one_stage(self) -> bool:
        return self.ours.transfers == self.theirs.transfers


def pair_of(ours: Lineage, theirs: Lineage, layout: Layout) -> Pair:
    return Pair(ours, theirs, layout.axes_between(ours.rank, theirs.rank))


def pairs_in(trace: Trace, lineages: Mapping[int, Lineage]) -> list[Pair]:
    """Return each rank with the first traced member of each of its groups, nearest first."""
    layout, ranks = Layout(trace.mesh, trace.mesh_ranks), {}
    for rank, lineage in lineages.items():
        axes = (layout.slice((axis,), rank) for axis in trace.mesh)
        for members in (*axes, *lineage.groups, lineages):
            if (first := min(lineages.keys() & set(members))) != rank:
                ranks[first, rank] = pair_of(lineages[first], lineage, layout)
    return sorted(ranks.values(), key=lambda pair: (len(pair.axes), pair.ranks))
