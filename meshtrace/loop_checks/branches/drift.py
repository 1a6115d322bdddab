"""Which weights would come out otherwise in a trial, where no collective evens that out."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from meshtrace.capture.provenance.observer import Provenance
from meshtrace.ir.lineage import Moment, Nodes
from meshtrace.loop_checks.replicas.fingerprints import LineagePair, fingerprints


class Ending(NamedTuple):
    """A trial's weights, at the point where it was stopped."""

    #: The step at whose start they are, or None at the end of the run.
    step: int | None
    #: The number of the trial's first own node, and its nodes from there on.
    first: int
    nodes: Nodes
    weights: Mapping[str, tuple[object, int]]


def ending(provenance: Provenance, first: int, step: int | None) -> Ending:
    weights = provenance.weights
    if not weights.known:  # The trial has skipped every optimizer step.
        weights.find()
    values = weights.values()
    nodes = {number: n for number, n in list(provenance.contents.nodes.items()) if number >= first}
    known = {name: (weights.known[name].cut_over, value) for name, value in values.items()}
    return Ending(step, first, nodes, known)


class Drift:
    """For the rank itself, once it has ended."""

    needs_a_control = False

    def __init__(self, provenance: Provenance, peers: Iterable[int]) -> None:
        self._weights, self._nodes = provenance.weights.known, dict(provenance.contents.nodes)
        lasts = (members[-1] for members in provenance.deliveries.groups)
        self._peers = sorted({*peers, *lasts} - {provenance.stream.rank})

    @cached_property
    def _prints(self) -> dict[int, int]:
        return fingerprints(self._nodes, None)

    def of(self, end: Ending | None) -> dict[int, list[str]]:
        """Return for each peer the names of the weights that would differ from that peer's."""
        pairs = dict(self._pairs(end)) if end else {}
        if end is None or not pairs:
            return {}
        prints = fingerprints(end.nodes, None, self._prints)
        pairs = {name: (a, b) for name, (a, b) in pairs.items() if prints[a] != self._prints[b]}
        theirs = {n: node for n, node in self._nodes.items() if n < end.first} | dict(end.nodes)
        drifts = {}
        for peer in self._peers if pairs else ():
            both = LineagePair(theirs, peer, self._nodes, peer)
            drifts[peer] = [name for name, pair in pairs.items() if both.difference(*pair)]
        return {peer: names for peer, names in drifts.items() if names}

    def is_of_a_rate(self, end: Ending) -> bool:
        return False

    def _pairs(self, end: Ending) -> Iterable[tuple[str, tuple[int, int]]]:
        for name, (cut_over, node) in end.weights.items():
            weight = self._weights.get(name)
            if weight is not None and weight.cut_over == cut_over:
                last = max(weight.history, key=lambda moment: moment.stage == 2)
                moment = Moment(end.step or 0, 0)
                yield name, (node, weight.history.get(moment, weight.history[last]))
