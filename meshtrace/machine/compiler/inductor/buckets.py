"""Which collectives of a graph went into those that Inductor's passes made.

It goes by the flow of data and not by the pass, so it also holds for a pass of the user's.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from meshtrace._torch.comm_ops import communicates, role_of
from meshtrace.capture.causes import NODE_KEY
from meshtrace.capture.members import MEMBERS_KEY, MemberNode
from meshtrace.ir import Cause

_ORIGIN_KEYS = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "partitioner_tag")
#: A pass may take a few ops before a call along, such as a cast.
_MAX_FEEDERS = 4


class _Original(NamedTuple):
    member: MemberNode
    #: What it sent, and what that was made of, the nearest first.
    feeders: list[fx.Node]


class Originals:
    """The collectives of a graph, before the passes change it in place."""

    def __init__(self, graph: fx.Graph) -> None:
        self._calls = {
            node: _Original(MemberNode.of(node), list(_feeders(node))) for node in _calls_in(graph)
        }

    def pass_on(self, graph: fx.Graph) -> None:
        """Give each new collective the lines, modules and causes of those that it replaces."""
        alive = set(graph.nodes)
        new = [node for node in _calls_in(graph) if node not in self._calls]
        distances = {node: _distances(node) for node in new}
        members: dict[fx.Node, list[MemberNode]] = defaultdict(list)
        taken: set[tuple[fx.Node, fx.Node | None]] = set()
        for old, (member, feeders) in self._calls.items():
            sent = next((each for each in feeders if each in alive), None)
            heirs = [n for n in new if sent in distances[n] and _is_like(n, member)]
            if heirs and old not in alive:
                # One value may be sent twice, in two buckets.
                heir = min(heirs, key=lambda n: (distances[n][sent], (n, sent) in taken))
                taken.add((heir, sent))
                members[heir].append(member)
        for node in new:
            _inherit(node, members[node])


def _inherit(node: fx.Node, members: list[MemberNode]) -> None:
    causes = {member.meta.get(NODE_KEY) for member in members}
    node.meta[NODE_KEY] = causes.pop() if len(causes) == 1 else Cause("direct", by="Inductor")
    for key in _ORIGIN_KEYS if members else ():
        node.meta[key] = members[0].meta.get(key)
    if len(members) > 1:
        node.meta[MEMBERS_KEY] = members


def _calls_in(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if communicates(node.target)]


def _is_like(node: fx.Node, member: MemberNode) -> bool:
    return role_of(node.target) == role_of(member.op) and _group(node) == member.group


def _group(node: fx.Node) -> object:
    return MemberNode.of(node).group


def _feeders(node: fx.Node) -> Iterator[fx.Node]:
    for _ in range(_MAX_FEEDERS):
        if not node.all_input_nodes:
            return
        yield (node := node.all_input_nodes[0])


def _distances(call: fx.Node) -> dict[fx.Node | None, int]:
    """Return how far each node is from the call, up to earlier calls.

    A buffer is filled by its users.
    """
    found: dict[fx.Node | None, int] = {call: 0}
    queue = deque([call])
    while queue:
        node = queue.popleft()
        for each in (*node.all_input_nodes, *_fillers(node)):
            if each not in found:
                found[each] = found[node] + 1
                queue.extend([each] * (not communicates(each.target)))
    return found


def _fillers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the ops that write into this value, or into a view of it."""
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        is_view = getattr(user.target, "is_view", False) or user.target is operator.getitem
        if is_view:
            yield from _fillers(user)
        elif schema is not None and schema.is_mutable and not communicates(user.target):
            yield user
