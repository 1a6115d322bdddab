"""Replicas that part in the later steps, or that come together again there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from meshtrace.ir.lineage import DATA, LEARNT, Form, Moment, Node, Nodes, Weight
from meshtrace.loop_checks.replicas.check import IsAllowed
from meshtrace.loop_checks.replicas.fingerprints import Divergence, LineagePair
from meshtrace.loop_checks.replicas.pairs import Pair
from meshtrace.loop_checks.replicas.problems import START_EQUAL, Diverged


@dataclass(frozen=True)
class LaterWeights:
    #: A history has only the moments at which its weight was seen to have changed.
    weights: Mapping[str, Weight]
    nodes: Nodes


class LaterReplicas:
    def __init__(self, reports: Mapping[int, LaterWeights]) -> None:
        self._reports = reports
        self._values = cache(lambda a, b: LineagePair(reports[a].nodes, b, reports[b].nodes, a))

    def agree_again(self, problem: Diverged) -> bool:
        """Return whether weights that nothing declares to be replicas are averaged now and then."""
        ranks = problem.ranks
        return problem.reason == START_EQUAL and all(
            any(self._values(*ranks).is_same(a, b) for _, a, b in self._changes(ranks, name))
            for name in problem.names
        )

    def problems(self, pairs: Sequence[Pair], is_allowed: IsAllowed) -> list[Diverged]:
        """Return DDP's weights that part first, on the nearest pair of ranks that has any."""
        for pair in (each for each in pairs if self._reports.keys() >= set(each.ranks)):
            found: dict[tuple[int, str | None], Diverged] = {}
            for name, weight in self._reports[pair.ranks[0]].weights.items():
                wraps = (who == "DDP" and pair.ranks[1] in ranks for ranks, who in weight.replicas)
                parted = self._parting(pair.ranks, name) if any(wraps) else None
                if parted and not is_allowed(weight.module, source := parted[1].root.source):
                    problem = Diverged(
                        module=weight.module,
                        ranks=pair.ranks,
                        axes=pair.axes,
                        reason="DDP",
                        after=parted[0],
                        difference=parted[1],
                        is_late=True,
                    )
                    found.setdefault((parted[0], source), problem).names.append(name)
            if found:
                return [found[min(found, key=lambda key: key[0])]]
        return []

    def _parting(self, ranks: tuple[int, int], name: str) -> tuple[int, Divergence] | None:
        parted = None
        for moment, *nodes in self._changes(ranks, name):
            difference = self._values(*ranks).difference(*nodes)
            if parted and not difference:
                return None
            if difference and _is_own_data(difference.root):
                parted = parted or (moment.step - 1, difference)
        return parted

    def _changes(self, ranks: tuple[int, int], name: str) -> Iterator[tuple[Moment, int, int]]:
        own = [self._reports[n].weights.get(name) for n in ranks if n in self._reports]
        histories = [each.history for each in own if each is not None]
        if len(histories) == len(ranks):
            ours, theirs = histories
            yield from ((at, ours[at], theirs[at]) for at in sorted(ours.keys() & theirs.keys()))


def _is_own_data(root: Node) -> bool:
    """Other ops prove nothing, since one rank may replay what the other runs."""
    return root.form is Form.DRAWN or root.traits & (DATA | LEARNT) == DATA
