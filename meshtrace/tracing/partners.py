"""The ranks to trace as well, so that replicas and branches can be compared along every axis."""

from collections.abc import Iterator, Mapping

from meshtrace.ir.layout import Layout
from meshtrace.ir.lineage import Lineage, Ranks
from meshtrace.worker.tasks import RankTrace


def partners(results: Mapping[int, RankTrace], layout: Layout) -> Iterator[int]:
    """A second member for each group of the lowest rank that needs one, and has none traced."""
    first = results[min(results)]
    if first.lineage is None:
        return
    traced = set(results)
    for members in sorted(set(_groups_to_compare(first, first.lineage, layout)), key=len):
        if len(members) > 1 and len(traced.intersection(members)) < 2:
            traced.add(last := max(rank for rank in members if rank != first.lineage.rank))
            yield last


def _groups_to_compare(result: RankTrace, lineage: Lineage, layout: Layout) -> Iterator[Ranks]:
    for branch in lineage.branches:
        calls = filter(None, (branch.expected, branch.actual))
        yield from (layout.members(c, lineage.rank) for c in calls if set(c.axes) <= {*layout.mesh})
    if not lineage.has_update:
        return
    weights = lineage.weights.values()
    yield from {members: None for weight in weights for members, _ in weight.replicas}
    # A pipeline's stages have no weights in common.
    stages = {axis for call in result.collectives if call.peer is not None for axis in call.axes}
    cuts = [set().union(*groups) for groups in {weight.cut_over for weight in weights}]
    for axis in (axis for axis in layout.mesh if axis not in stages):
        members = layout.slice((axis,), lineage.rank)
        if not all(cut.issuperset(members) for cut in cuts):
            yield members
