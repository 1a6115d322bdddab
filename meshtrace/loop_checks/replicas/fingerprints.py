"""Whether two ranks hold the same value and, if not, where the difference came in.

A fingerprint is a hash of a node's op and of its operands' fingerprints, as in value numbering.
It is made for one peer: a collective that gives both ranks the same forgets what went into it,
and one in which the peer has a group of its own passes the rank's own part on. So one graph
answers for every axis of a mesh.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from meshtrace.ir.lineage import LEARNT, PART, UNCERTAIN, Delivery, Form, Node, Nodes

_Pair = tuple[int, int]
#: These hand each member a share of its own, to work on by design.
_ROUTING = ("all_to_all", "scatter")


def fingerprints(
    nodes: Nodes, peer: int | None, known: Mapping[int, int] | None = None
) -> dict[int, int]:
    """Return a hash of each node's value.

    ``known`` has those of earlier nodes, which ``nodes`` goes on from.
    """
    prints = dict(known or {})
    #: By the identity of a group's members, since hashing thousands of them would take long.
    has_peer: dict[int, bool] = {}
    for number, (form, op, numbers, indices, operands, _, _, delivery, _) in nodes.items():
        parts = [prints[operand] for operand in operands]
        if form is Form.JOINED:
            # How a buffer is cut up says nothing about what it holds.
            parts = [part for part, _ in itertools.groupby(parts)]
            prints[number] = parts[0] if len(parts) == 1 else hash(tuple(parts))
            continue
        if delivery is not None:
            if (group := id(delivery.members)) not in has_peer:
                has_peer[group] = peer in delivery.members
            if has_peer[group]:
                parts = [delivery.call, 0 if delivery.is_shared else delivery.position]
        prints[number] = hash((op, numbers, indices, *parts))
    return prints


class Divergence(NamedTuple):
    """The first value that differs, though all that it was made of is equal."""

    root: Node
    #: The node on the way up in which it first meets a weight, if it is none itself.
    meeting: Node | None


class LineagePair:
    """The values of one rank against those of another."""

    def __init__(self, ours: Nodes, peer: int, theirs: Nodes, their_peer: int) -> None:
        self._nodes, self._peer, self._peers = (ours, theirs), peer, (peer, their_peer)
        self._prints = cache(lambda: (fingerprints(ours, peer), fingerprints(theirs, their_peer)))
        self._found: dict[bool, dict[_Pair, Divergence | None]] = {False: {}, True: {}}

    def difference(self, ours: int, theirs: int, *, by_design: bool = False) -> Divergence | None:
        """Return where two values come to differ, or None unless they surely do.

        ``by_design`` excuses what ranks do on purpose when they split a model by hand: routing
        tokens, and picking their own part of an activation.
        """
        found, start = self._found[by_design], (ours, theirs)
        stack = [start]
        while stack:
            pair = stack[-1]
            if pair in found:
                stack.pop()
                continue
            below, own = self._examined(*pair, by_design)
            for each in below:
                if each not in found:
                    stack.append(each)
                    break
                if (deeper := found[each]) is not None:
                    node = self._nodes[0][pair[0]]
                    meets = node.callers and not (deeper.meeting or deeper.root.traits & LEARNT)
                    found[pair] = deeper._replace(meeting=node) if meets else deeper
                    break
            else:
                found[pair] = own and Divergence(own, None)
        return found[start]

    def print_of(self, ours: int) -> int:
        return self._prints()[0][ours]

    def is_same(self, ours: int, theirs: int) -> bool:
        """Return whether two values are surely equal."""
        is_known = not self._nodes[0][ours].traits & UNCERTAIN
        return is_known and self.look_alike(ours, theirs)

    def look_alike(self, ours: int, theirs: int) -> bool:
        """Return whether two values were made in the same way, if perhaps of unknowns."""
        return self._prints()[0][ours] == self._prints()[1][theirs]

    def is_own_part(self, ours: int | None, theirs: int | None) -> bool:
        """Return whether two values are different parts of one that a call has given to both."""
        difference = None if ours is None or theirs is None else self.difference(ours, theirs)
        if difference is None or difference.root.op != PART:
            return False
        return (call := self.arrival(difference.root.operands[0])) is not None and call.is_shared

    def arrival(self, ours: int) -> Delivery | None:
        """Return the call with the peer that this value came out of, with only its scale changed
        since.
        """
        node = self._nodes[0][ours]
        while node.form in (Form.MAPPED, Form.JOINED, Form.DELIVERED) and node.operands:
            if node.delivery is not None and self._peer in node.delivery.members:
                return node.delivery
            node = self._nodes[0][node.operands[0]]
        return None

    def _examined(self, ours: int, theirs: int, by_design: bool) -> tuple[list[_Pair], Node | None]:
        """Return the pairs of operands to look into, and our node if it differs by itself."""
        if self._prints()[0][ours] == self._prints()[1][theirs]:
            return [], None
        (a, left), (b, right) = self._opened(0, ours), self._opened(1, theirs)
        if a.delivery and b.delivery:
            if self._peer in a.delivery.members:
                return [], None if by_design and a.delivery.kind in _ROUTING else a
            is_parallel = a.op == b.op and a.delivery.position == b.delivery.position
            return list(zip(left, right, strict=False)) if is_parallel else [], None
        if (a.form, a.op, len(left)) != (b.form, b.op, len(right)):
            is_in_doubt = (a.traits | b.traits) & UNCERTAIN
            return [], None if is_in_doubt or self._is_copy(0, a) or self._is_copy(1, b) else a
        is_excused = by_design and a.traits & LEARNT
        differs = a.numbers != b.numbers or (a.indices != b.indices and not is_excused)
        return list(zip(left, right, strict=True)), a if differs else None

    def _opened(self, side: int, number: int) -> tuple[Node, list[int]]:
        node = self._nodes[side][number]
        if node.form is not Form.JOINED:
            return node, list(node.operands)
        runs = itertools.groupby(node.operands, self._prints()[side].get)
        distinct = [next(run) for _, run in runs]
        return self._opened(side, distinct[0]) if len(distinct) == 1 else (node, distinct)

    def _is_copy(self, side: int, node: Node) -> bool:
        """Whether it is from a root, or the peer's slot of a gather. The sender may use its own."""
        return any(
            call.is_passive
            or (call.kind == "all_gather" and self._peers[side] in call.members[each.indices :][:1])
            for each in self._chain(side, node)
            if (call := each.delivery)
        )

    def _chain(self, side: int, node: Node) -> Iterator[Node]:
        yield node
        while node.form in (Form.MAPPED, Form.JOINED) and len(node.operands) == 1:
            yield (node := self._nodes[side][node.operands[0]])
