"""Reports where a rank's weights come from, and which ranks it must be compared with."""

from collections.abc import Iterator, Sequence

from meshtrace.capture.provenance.observer import Provenance
from meshtrace.ir import Collective
from meshtrace.ir.layout import Layout
from meshtrace.ir.lineage import Lineage
from meshtrace.tracing.rank import RankObserver


class WeightLineage(RankObserver):
    def report(self) -> Lineage | None:
        rank = self.rank
        if not rank.finished:
            return None
        lineage = rank.capture.observer(Provenance).lineage()
        if lineage.has_update:
            layout = Layout(*self.stream.groups.mesh())
            rank.hints.groups_to_compare += _groups_of_replicas(lineage, rank.calls(), layout)
        return lineage


def _groups_of_replicas(
    lineage: Lineage, calls: Sequence[Collective], layout: Layout
) -> Iterator[tuple[int, ...]]:
    weights = lineage.weights.values()
    yield from {members: None for weight in weights for members, _ in weight.replicas}
    # A pipeline's stages have no weights in common.
    stages = {axis for call in calls if call.peer is not None for axis in call.axes}
    cuts = [set().union(*groups) for groups in {weight.cut_over for weight in weights}]
    for axis in (axis for axis in layout.mesh if axis not in stages):
        members = layout.slice((axis,), lineage.rank)
        if not all(cut.issuperset(members) for cut in cuts):
            yield members
