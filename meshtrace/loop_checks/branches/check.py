"""Reads whose value can differ between ranks, and then sends them different ways."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.layout import Layout
from meshtrace.ir.lineage import Form, Lineage
from meshtrace.loop_checks.branches.outcomes import MAX_VISITS, Branch, LaterReads, TriedReads
from meshtrace.loop_checks.branches.problems import (
    ReadDecidesCalls,
    ReadDecidesWeights,
    ReadNotFollowed,
    StandInDecides,
    TooManyReads,
)
from meshtrace.loop_checks.replicas.check import IsAllowed, Replicas
from meshtrace.loop_checks.replicas.pairs import Pair, pair_of

#: Which of some weights two ranks should hold alike, if a value from this line decides them.
_Replicated = Callable[[Pair, Sequence[str], str | None], tuple[str, ...]]


def _replicated(pair: Pair, names: Sequence[str], source: str | None) -> tuple[str, ...]:
    return tuple(filter(Replicas(pair).reason, names))


def check_branches(
    trace: Trace,
    reads: Mapping[int, TriedReads],
    lineages: Mapping[int, Lineage],
    replicated: _Replicated = _replicated,
) -> list[Problem]:
    """Return a problem for each read that parts two ranks, and for each other that is a guess.

    With no ``lineages``, ranks are not compared.
    """
    layout = Layout(trace.mesh, trace.mesh_ranks)
    pair = cache(lambda ours, theirs: pair_of(lineages[ours], lineages[theirs], layout))
    parting: dict[str | None, Problem] = {}
    judged: set[Hashable] = set()
    for rank in (rank for rank in lineages if rank in reads):
        for branch in (each for each in reads[rank].branches if each.place not in judged):
            peers = _concerned(branch, reads[rank], lineages[rank], layout, lineages)
            pairs = (pair(rank, peer) for peer in sorted(peers - {rank, *branch.followers}))
            nearest = sorted(pairs, key=lambda each: len(each.axes))
            found = (_parting(branch, each, reads, replicated) for each in nearest)
            if problem := next(filter(None, found), None):
                parting.setdefault(branch.source, problem)
                judged.add(branch.place)
    problems = list(parting.values())
    for rank, own in reads.items():
        problems += (StandInDecides(each, rank) for each in own.guesses if each.place not in judged)
        if own.first_left_out:
            problems.append(TooManyReads(own.first_left_out, rank))
    return problems


def check_later_branches(
    trace: Trace,
    reports: Mapping[int, LaterReads],
    traced: Mapping[int, Lineage],
    is_allowed: IsAllowed,
) -> list[Problem]:
    """Only the lineages of the ``traced`` steps tell which weights are replicas."""

    def replicated(pair: Pair, names: Sequence[str], source: str | None) -> tuple[str, ...]:
        if not traced.keys() >= set(pair.ranks):
            return ()
        ours, theirs = (traced[rank] for rank in pair.ranks)
        return Replicas(Pair(ours, theirs, pair.axes)).updated_apart(names, is_allowed, source)

    reads = {rank: each.reads for rank, each in reports.items()}
    lineages = {rank: each.lineage for rank, each in reports.items()}
    return check_branches(trace, reads, lineages, replicated)


def _concerned(
    branch: Branch, reads: TriedReads, lineage: Lineage, layout: Layout, traced: Collection[int]
) -> set[int]:
    """Return the traced ranks that would be left waiting, or with other weights."""
    calls = [call for call in (branch.expected, branch.actual) if call is not None]
    if not calls:
        return set(traced).intersection(traced if branch.is_unfinished else branch.drifts)
    peers: set[int] = set()
    for call in calls:
        if not layout.knows(call):
            continue
        members = layout.members(call, lineage.rank)
        if call.peer is None:
            peers.update(members)
        elif not _was_exchanged(reads.values[branch.place], lineage):
            peers.add(members[call.peer])
    # A value that has gone over one axis and then another has reached the ranks in between too.
    told = {axis for rank in branch.followers for axis in layout.axes_between(lineage.rank, rank)}
    if len(told) > 1:
        peers = {p for p in peers if not told.issuperset(layout.axes_between(lineage.rank, p))}
    return peers.intersection(traced)


def _was_exchanged(values: Sequence[int], lineage: Lineage) -> bool:
    """Return whether both ends of a transfer know the value, such as how many tokens go where."""
    read = set(values)
    nodes = [lineage.nodes[each] for each in read]
    read.update(each for node in nodes if node.form is Form.MAPPED for each in node.operands)
    return bool(read & lineage.exchanged)


def _parting(
    branch: Branch, pair: Pair, reads: Mapping[int, TriedReads], replicated: _Replicated
) -> Problem | None:
    weights = replicated(pair, branch.drifts.get(pair.theirs.rank, ()), branch.source)
    if branch.drifts and not weights:
        return None
    ours, theirs = (reads[n].values.get(branch.place, ())[:MAX_VISITS] for n in pair.ranks)
    differences = (pair.values.difference(*both) for both in zip(ours, theirs, strict=False))
    difference = next(filter(None, differences), None)
    is_passed_on = any(pair.theirs.rank in pair.ours.broadcast.get(each, ()) for each in ours)
    if not difference and (theirs or branch.is_unfinished or is_passed_on):
        return None
    facts: dict[str, Any] = {
        "branch": branch,
        "ranks": pair.ranks,
        "axes": pair.axes,
        "difference": difference,
    }
    if branch.is_unfinished:
        return ReadNotFollowed(**facts)
    return ReadDecidesWeights(**facts, weights=weights) if weights else ReadDecidesCalls(**facts)
