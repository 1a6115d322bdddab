"""Tests of a rank's own value that can decide nothing, since its reduction was tested first.

In ``total.isnan() or loss.isnan()`` a loss that is NaN has already made the total NaN on all ranks.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.capture.provenance.flow import name_hash
from meshtrace.ir.lineage import Node, Nodes, Ranks
from meshtrace.loop_checks.branches.other_values import NOT_FINITE, Other
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import TrialResult

#: So many ops may lie between a value and the two tests.
_MAX_OPS = 32
_TESTING = set(map(name_hash, ("gt", "ge", "lt", "le", "eq", "ne", "isnan", "isinf")))
_NEGATING = set(map(name_hash, ("bitwise_not", "logical_not")))
_COPYING = set(map(name_hash, ("_to_copy", "copy")))
#: For a comparison: whether a larger value makes it true. A test for 0 is of a count.
_RISING = {name_hash(name): True for name in ("gt", "ge")} | {
    name_hash(name): False for name in ("lt", "le")
}
#: ``isfinite`` is made of ``x == x`` and ``abs(x) != inf``.
_CATCHING: dict[int, tuple[Other, ...]] = {
    **dict.fromkeys(map(name_hash, ("isnan", "eq", "ne")), ("NaN",)),
    **dict.fromkeys(map(name_hash, ("isinf", "abs")), ("infinite",)),
}
_RAISING, _LOWERING = ("max", "bor"), ("min", "band", "product")


class Tried(NamedTuple):
    read: Read
    other: Other
    result: TrialResult
    #: All values that have given this result.
    others: Sequence[Other]


def decided_before(earlier: Tried, own: Tried, nodes: Nodes) -> Ranks:
    """Return the ranks for which the own value's trial means that the earlier one's comes true."""
    theirs, ours = _apart(earlier.read.node, own.read.node, nodes)
    calls = [node for node in theirs if node.delivery]
    if len(calls) != 1 or (call := calls[0].delivery) is None or call.kind != "all_reduce":
        return ()
    is_reduced_first = not any(n.op in _TESTING for n in theirs[theirs.index(calls[0]) :])
    if is_reduced_first and (caught := _caught(own, ours)):
        return call.members if caught <= _caught(earlier, theirs) else ()
    raises = _raises(own, ours, is_reduced_first=is_reduced_first)
    if raises is not None and sum(node.op in _NEGATING for node in (*ours, *theirs)) % 2:
        raises = not raises
    if call.reduce == "sum" and not is_reduced_first:  # It is a count of flags.
        return call.members if raises and _ops(ours) <= _ops(theirs) else ()
    if raises is None or call.reduce not in (_RAISING if raises else _LOWERING):
        return ()
    if not is_reduced_first:  # It is a flag, which the reduction can only turn round.
        is_turned = earlier.other in ("the opposite", "1" if raises else "0")
        return call.members if is_turned and _ops(ours) <= _ops(theirs) else ()
    is_alike = _ops(ours) == _ops(theirs) and _alike(own) & ~_alike(earlier) in (0, 1)
    return call.members if is_alike else ()


def _apart(first: int, second: int, nodes: Nodes) -> tuple[list[Node], list[Node]]:
    """Return the nodes that only the one value is made of, and only the other, latest first."""
    sides, queue = {first: 1}, [-first, -second]
    sides[second] = sides.get(second, 0) | 2
    heapq.heapify(queue)
    own: dict[int, list[Node]] = {1: [], 2: [], 3: []}
    while any(sides[-number] != 3 for number in queue):
        if sum(map(len, own.values())) > _MAX_OPS:
            return [], []
        number = -heapq.heappop(queue)
        own[sides[number]].append(nodes[number])
        for operand in nodes[number].operands:
            if operand not in sides:
                heapq.heappush(queue, -operand)
            sides[operand] = sides.get(operand, 0) | sides[number]
    return (own[1], own[2]) if queue else ([], [])


def _ops(nodes: list[Node]) -> Counter[tuple[int, int, int]]:
    computing = (
        node for node in nodes if not node.delivery and node.op not in _COPYING | _NEGATING
    )
    return Counter((node.op, node.numbers, node.indices) for node in computing)


def _caught(tried: Tried, ops: list[Node]) -> set[Other]:
    """Return which of NaN and infinity a test is for."""
    if tried.read.origin is None or tried.read.origin.kind != "finite":
        return {each for each in tried.others if each in NOT_FINITE and tried.other in NOT_FINITE}
    return {other for node in ops for other in _CATCHING.get(node.op, ())}


def _raises(own: Tried, ops: list[Node], *, is_reduced_first: bool) -> bool | None:
    """Return whether the trial makes what goes into the reduction larger, if that is known."""
    if (truth := own.read.value.truth) is None:
        ways: dict[Other, bool] = {"larger numbers": True, "smaller numbers": False, "0": False}
        return ways.get(own.other)
    if not is_reduced_first:
        return not truth
    rising = (
        _RISING.get(ops[0].op, False if ops[0].op == name_hash("eq") else None) if ops else True
    )
    return None if rising is None else rising is not truth


def _alike(tried: Tried) -> int:
    """Return the candidates that all of a trial's tests would send its way."""
    alike = -1
    for decision in tried.result.decisions:
        alike &= next((each for each in decision.sets if each & 1), -1)
    return alike if tried.read.value.truth is None else -1
