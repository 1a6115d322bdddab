"""Reads whose value can differ between ranks, and then sends them different ways."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from meshtrace.graph_checks.pairs import Pair, pair_of
from meshtrace.graph_checks.replicas import Replicas
from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.fingerprints import Difference
from meshtrace.ir.layout import Layout
from meshtrace.ir.lineage import Branch, Form, Lineage

#: So many times of reading at one place are compared.
_MAX_VISITS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Divergent(Problem):
    branch: Branch
    ranks: tuple[int, int]
    axes: tuple[str, ...]
    #: None if the second rank never reads the value.
    difference: Difference | None
    #: The replicas that would part, where the calls stay the same.
    weights: tuple[str, ...]


def check_branches(trace: Trace, lineages: Mapping[int, Lineage]) -> list[Divergent]:
    layout = Layout(trace.mesh, trace.mesh_ranks)
    pair = cache(lambda ours, theirs: pair_of(lineages[ours], lineages[theirs], layout))
    found: dict[str | None, Divergent] = {}
    for rank, lineage in lineages.items():
        for branch in (each for each in lineage.branches if each.source not in found):
            peers = _concerned(branch, lineage, layout, lineages) - {rank, *branch.followers}
            nearest = sorted(
                (pair(rank, peer) for peer in sorted(peers)), key=lambda p: len(p.axes)
            )
            if problem := next((p for each in nearest for p in _parting(branch, each)), None):
                found[branch.source] = problem
    return list(found.values())


def _concerned(
    branch: Branch, lineage: Lineage, layout: Layout, lineages: Mapping[int, Lineage]
) -> set[int]:
    """The traced ranks that would be left waiting, or with other weights."""
    calls = [call for call in (branch.expected, branch.actual) if call is not None]
    if not calls:
        return lineages.keys() & (lineages if branch.is_unfinished else branch.drifts)
    peers: set[int] = set()
    for call in calls:
        if call.layout is None and not set(call.axes) <= layout.mesh.keys():
            continue
        members = layout.members(call, lineage.rank)
        if call.peer is None:
            peers.update(members)
        elif not _was_exchanged(branch, lineage):
            peers.add(members[call.peer])
    # Word that has gone over one axis and then another has reached the ranks in between too.
    told = {axis for rank in branch.followers for axis in layout.axes_between(lineage.rank, rank)}
    if len(told) > 1:
        peers = {p for p in peers if not told.issuperset(layout.axes_between(lineage.rank, p))}
    return peers & lineages.keys()


def _was_exchanged(branch: Branch, lineage: Lineage) -> bool:
    """Transfers may follow counts that both ends know, such as how many tokens go where."""
    read = set(lineage.reads[branch.place])
    nodes = [lineage.nodes[each] for each in read]
    read.update(each for node in nodes if node.form is Form.MAPPED for each in node.operands)
    return bool(read & lineage.exchanged)


def _parting(branch: Branch, pair: Pair) -> Iterator[Divergent]:
    replicas = Replicas(pair)
    weights = tuple(filter(replicas.reason, branch.drifts.get(pair.theirs.rank, ())))
    if branch.drifts and not weights:
        return
    ours, theirs = (
        each.reads.get(branch.place, ())[:_MAX_VISITS] for each in (pair.ours, pair.theirs)
    )
    differences = (pair.values.difference(*both) for both in zip(ours, theirs, strict=False))
    difference = next(filter(None, differences), None)
    if difference or not (theirs or branch.is_unfinished):
        yield Divergent(
            branch=branch, ranks=pair.ranks, axes=pair.axes, difference=difference, weights=weights
        )
