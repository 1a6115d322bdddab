"""Replicas that part in the later steps, or that come together again there."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from meshtrace.ir.lineage import DATA, LEARNT, Form, Moment, Node, Nodes, Weight
from meshtrace.loop_checks.replicas.check import IsAllowed, Look, Replicas, lasting_parting
from meshtrace.loop_checks.replicas.fingerprints import LineagePair
from meshtrace.loop_checks.replicas.overwrites import Overwrites, lone_writes
from meshtrace.loop_checks.replicas.pairs import Pair
from meshtrace.loop_checks.replicas.problems import START_EQUAL, Diverged, WrittenAlone

_Ranks = tuple[int, int]


@dataclass(frozen=True)
class LaterWeights:
    #: A history has the starts of those steps at which its weight was seen to have changed.
    #: At an update it has the gradient instead.
    weights: Mapping[str, Weight]
    nodes: Nodes


class LaterReplicas:
    def __init__(
        self, reports: Mapping[int, LaterWeights], overwrites: Mapping[int, Overwrites]
    ) -> None:
        self._reports, self._overwrites = reports, overwrites
        self._values = cache(lambda a, b: LineagePair(reports[a].nodes, b, reports[b].nodes, a))

    def agree_again(self, problem: Diverged) -> bool:
        """Return whether weights that nothing declares to be replicas are averaged now and then."""
        return problem.reason == START_EQUAL and all(
            self._agree_after(0, problem.ranks, name) for name in problem.names
        )

    def problems(
        self, pairs: Sequence[Pair], is_allowed: IsAllowed
    ) -> list[Diverged | WrittenAlone]:
        """Return the weights that part first, on the nearest pair of ranks that has any."""
        for pair in (each for each in pairs if self._reports.keys() >= set(each.ranks)):
            found: dict[Hashable, Diverged | WrittenAlone] = {}
            replicas = Replicas(pair)
            named: list[tuple[str, Diverged | WrittenAlone]] = [*self._written(pair, replicas)]
            named += self._parted(pair, replicas)
            for name, each in named:
                if not is_allowed(each.module, each.source):
                    names = found.setdefault((each.after, each.source), each).names
                    if name not in names:
                        names.append(name)
            if found:
                return [min(found.values(), key=lambda each: each.after or 0)]
        return []

    def _reason(self, pair: Pair, replicas: Replicas, name: str) -> str | None:
        """Return why two ranks should keep a weight equal, unless each update sees to that."""
        weight = self._reports[pair.ranks[0]].weights.get(name)
        is_traced = name in pair.ours.weights
        if weight is None or (is_traced and replicas.is_sent_after_updates(name)):
            return None
        if any(who == "DDP" and pair.ranks[1] in ranks for ranks, who in weight.replicas):
            return "DDP"
        return replicas.reason(name) if is_traced and replicas.stays_equal(name) else None

    def _written(self, pair: Pair, replicas: Replicas) -> Iterator[tuple[str, WrittenAlone]]:
        is_known = self._overwrites.keys() >= set(pair.ranks)
        for each in lone_writes(self._overwrites, pair.ranks) if is_known else ():
            reason = self._reason(pair, replicas, name := each.target[0])
            if reason and not self._agree_after(each.after + 1, pair.ranks, name):
                module = self._reports[pair.ranks[0]].weights[name].module
                problem = WrittenAlone(
                    module=module, ranks=pair.ranks, axes=pair.axes, reason=reason, lone=each
                )
                yield name, problem

    def _parted(self, pair: Pair, replicas: Replicas) -> Iterator[tuple[str, Diverged]]:
        for name, weight in self._reports[pair.ranks[0]].weights.items():
            reason = self._reason(pair, replicas, name) if weight.history else None
            if reason and (parted := lasting_parting(self._looks(pair.ranks, name, reason))):
                moment, difference = parted
                problem = Diverged(
                    module=weight.module,
                    ranks=pair.ranks,
                    axes=pair.axes,
                    reason=reason,
                    after=moment.step - (moment.stage == 0),
                    difference=difference,
                    is_late=True,
                )
                yield name, problem

    def _looks(self, ranks: _Ranks, name: str, reason: str) -> Iterator[Look]:
        """A gradient that is equal does not show that the weights have come together again."""
        for moment, *nodes in self._changes(ranks, name):
            difference = self._values(*ranks).difference(*nodes, by_design=reason == START_EQUAL)
            if _is_own_data(difference.root) if difference else moment.stage == 0:
                yield moment, bool(difference), difference

    def _agree_after(self, step: int, ranks: _Ranks, name: str) -> bool:
        return any(
            moment.stage == 0 and moment.step > step and self._values(*ranks).is_same(*nodes)
            for moment, *nodes in self._changes(ranks, name)
        )

    def _changes(self, ranks: _Ranks, name: str) -> Iterator[tuple[Moment, int, int]]:
        own = [self._reports[n].weights.get(name) for n in ranks if n in self._reports]
        histories = [each.history for each in own if each is not None]
        if len(histories) == len(ranks):
            ours, theirs = histories
            yield from ((at, ours[at], theirs[at]) for at in sorted(ours.keys() & theirs.keys()))


def _is_own_data(root: Node) -> bool:
    """Other ops prove nothing, since one rank may replay what the other runs."""
    return root.form is Form.DRAWN or root.traits & (DATA | LEARNT) == DATA
