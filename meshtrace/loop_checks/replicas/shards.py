"""Weights that start equal on two ranks, and that the forward treats as shards of one.

Ranks that give a layer the same input, and then combine its results, gain nothing unless each has
another part of it. That is how a head is sharded by class, whatever the seeds are.
"""

from collections.abc import Iterator

from meshtrace.ir.lineage import DATA, LEARNT, PART, Form, Lineage, Node
from meshtrace.loop_checks.replicas.pairs import Pair

_NONE = frozenset[str]()


def combined_shards(pair: Pair) -> set[str]:
    theirs = {_result(node): node for node in pair.theirs.nodes.values() if node.delivery}
    found = set[str]()
    for node, names in _last_before_calls(pair.ours):
        call, other = node.delivery, theirs.get(_result(node))
        if not (call and other and other.operands and pair.theirs.rank in call.members):
            continue
        difference = pair.values.difference(node.operands[0], other.operands[0])
        # Each rank may first pick the labels or the tokens that fall into its own range.
        if difference is None or (call.kind == "all_reduce" and _is_own_range(difference.root)):
            found |= names
    return found


def _result(node: Node) -> tuple[int, int] | None:
    return node.delivery and (node.delivery.call, node.indices)


def _is_own_range(root: Node) -> bool:
    return root.form in (Form.MAPPED, Form.COMPUTED) and root.op != PART


def _last_before_calls(lineage: Lineage) -> Iterator[tuple[Node, frozenset[str]]]:
    """Yield the calls of the first forward, each with the last layer's weights before it."""
    #: The nodes that are made of weights alone, and for each node the last weights that it has met.
    alone, met = set[int](), dict[int, frozenset[str]]()
    for name, weight in (each for each in lineage.weights.items() if each[1].history):
        alone.add(start := weight.history[min(weight.history)])
        met[start] = met.get(start, _NONE) | {name}
    for number, node in lineage.nodes.items():
        if number >= lineage.first_backward:
            return
        inputs = [each for each in node.operands if each in met]
        if number in met or not inputs:
            continue
        if node.delivery is not None:
            if inputs[0] not in alone:
                yield node, met[inputs[0]]
            continue
        weights = [each for each in inputs if each in alone]
        others = (lineage.nodes[each] for each in node.operands if each not in alone)
        if not any(each.traits & (DATA | LEARNT) for each in others):
            alone.add(number)
        # A bias or a scale is a part of the layer before it.
        inputs = weights if weights and node.form is Form.COMPUTED else inputs
        met[number] = _NONE.union(*map(met.__getitem__, inputs))
