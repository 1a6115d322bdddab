"""Weights that should be equal on two ranks, and are not."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial

from meshtrace.ir.lineage import DATA, Form, Moment, Ranks, Weight
from meshtrace.loop_checks.replicas.fingerprints import Divergence
from meshtrace.loop_checks.replicas.pairs import Pair
from meshtrace.loop_checks.replicas.problems import SHARE_A_GRADIENT, START_EQUAL, Diverged
from meshtrace.loop_checks.replicas.shards import combined_shards

#: Whether the policies let a weight of this module differ, by a value from this line.
IsAllowed = Callable[[str, str | None], bool]
#: Whether two replicas differ at a moment, and why, if that is known.
Look = tuple[Moment, bool, Divergence | None]


def check_replicas(pairs: Sequence[Pair], is_allowed: IsAllowed) -> list[Diverged]:
    """Return one problem for all weights that differ in the same way, each for its nearest pair of
    ranks.
    """
    found: dict[Hashable, Diverged] = {}
    told: set[str] = set()
    for pair in pairs:
        replicas = Replicas(pair)
        for name in (name for name in pair.ours.weights if name not in told):
            for each in replicas.problems(name):
                told.add(name)
                if not is_allowed(each.module, each.source):
                    found.setdefault((each.axes, each.after, each.source), each).names.append(name)
    # What parts later has mostly only followed.
    first = min((each.after or 0 for each in found.values()), default=0)
    return [each for each in found.values() if (each.after or 0) == first]


def lasting_parting(looks: Iterable[Look]) -> tuple[Moment, Divergence | None] | None:
    """Return when and why two replicas first differ, if they stay apart.

    Weights that come together again do so by design, as in local SGD or a late gather.
    """
    parted = None
    for moment, differ, difference in looks:
        if parted and not differ:
            return None
        parted = parted or ((moment, difference) if differ else None)
    return parted


class Replicas:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._peer = pair, pair.theirs.rank

    def reason(self, name: str) -> str | None:
        """Return why the two ranks should hold the same under this name, if they should."""
        if (both := self._alike(name)) is None:
            return None
        ours = both[0]
        if declared := self._declared(ours.replicas):
            return declared
        if not self._pair.is_of_one_stage or not self._pair.ours.has_update:
            return None
        is_flat_copy = not ours.is_named and len(ours.shape) == 1
        if is_flat_copy and name in self._split:
            return (
                None  # It is ZeRO's shard. If the ranks should agree, the model's weights show it.
            )
        if self._pair.values.is_own_part(ours.gradient, both[1].gradient):
            return None
        arrival = None if ours.gradient is None else self._pair.values.arrival(ours.gradient)
        if arrival is not None and arrival.kind == "all_reduce":
            return SHARE_A_GRADIENT
        if arrival is not None and not arrival.is_shared:
            return None  # It is a shard that was cut by hand.
        # Zeros are equal on all ranks also where they are a shard, as is the weight beside them.
        # A matrix of them, unlike a norm, is a shard anywhere in a model that is cut up.
        start = self._pair.ours.nodes[ours.history[min(ours.history)]]
        is_blank = len(ours.shape) > 1 and not start.traits & DATA
        is_shard = (
            bool(self._split) if is_blank else any(self._is_beside(e, name) for e in self._split)
        )
        return None if is_shard or name in self._combined else START_EQUAL

    def _is_beside(self, other: str, name: str) -> bool:
        """Return whether a weight lies in the module of another, or further in."""
        weight, module = self._pair.ours.weights[name], name.rpartition(".")[0]
        if module:
            return other.startswith(f"{module}.")
        # The first module that a script calls has no name, also if it is only a norm.
        return len(weight.shape) > 1 or not weight.is_named or "." not in other

    def updated_apart(
        self, names: Iterable[str], is_allowed: IsAllowed, source: str | None
    ) -> tuple[str, ...]:
        """Return the replicas among these that no collective evens out after an update."""

        def is_one(name: str) -> bool:
            weight = self._pair.ours.weights.get(name)
            if weight is None or not self.reason(name) or is_allowed(weight.module, source):
                return False
            return not self._ends_in_a_call(weight)

        return tuple(filter(is_one, names))

    def is_sent_after_updates(self, name: str) -> bool:
        """Return whether a call hands out the weight once it is updated, as in ZeRO."""
        weight = self._pair.ours.weights[name]
        return weight.gradient is not None and self._ends_in_a_call(weight)

    def _ends_in_a_call(self, weight: Weight) -> bool:
        nodes = self._pair.ours.nodes
        node = nodes[weight.history[max(weight.history)]]
        while not node.delivery and (len(node.operands) == 1 or node.form is Form.JOINED):
            node = nodes[node.operands[0]]
        return bool(node.delivery and self._peer in node.delivery.members)

    def stays_equal(self, name: str) -> bool:
        """Return whether nothing shows that the ranks differ in it, even for a while."""
        both = self._alike(name)
        return both is not None and not any(each[1] for each in self._looks(*both, by_design=False))

    def problems(self, name: str) -> Iterator[Diverged]:
        if (both := self._alike(name)) is None:
            return
        ours, theirs = both
        diverged = partial(
            Diverged, module=ours.module, ranks=self._pair.ranks, axes=self._pair.axes
        )
        reason = self.reason(name)
        looks = self._looks(ours, theirs, by_design=reason == START_EQUAL)
        if reason and (parted := lasting_parting(looks)):
            moment, difference = parted
            after = moment.step - (moment.stage < 2)
            yield diverged(reason=reason, after=after, difference=difference)
        elif (reason := self._declared(ours.gradient_replicas)) and theirs.gradient is not None:
            assert ours.gradient is not None
            if ours.gradient_digest is not None and ours.gradient_digest == theirs.gradient_digest:
                return
            if difference := self._pair.values.difference(ours.gradient, theirs.gradient):
                yield diverged(reason=reason, after=None, difference=difference)

    def _alike(self, name: str) -> tuple[Weight, Weight] | None:
        ours, theirs = self._pair.ours.weights[name], self._pair.theirs.weights.get(name)
        if theirs is None or (ours.shape, ours.shard) != (theirs.shape, theirs.shard):
            return None
        return (ours, theirs) if ours.history.keys() & theirs.history.keys() else None

    def _declared(self, replicas: Sequence[tuple[Ranks, str]]) -> str | None:
        return next((who for members, who in replicas if self._peer in members), None)

    @cached_property
    def _combined(self) -> set[str]:
        return combined_shards(self._pair)

    @cached_property
    def _split(self) -> list[str]:
        """The weights that start otherwise on the two ranks, with no placement that says so."""
        names = []
        for name, ours in self._pair.ours.weights.items():
            theirs = self._pair.theirs.weights.get(name)
            if theirs is None or ours.shape != theirs.shape:
                names.append(name)
            elif self._alike(name):
                start = min(ours.history.keys() & theirs.history.keys())
                names += [name] * self._differ(ours, theirs, start, by_design=False)[0]
        return names

    def _looks(self, ours: Weight, theirs: Weight, *, by_design: bool) -> Iterator[Look]:
        moments = sorted(ours.history.keys() & theirs.history.keys())
        if moments[0].stage == 0 and len(moments) > 1 and moments[1].stage == 1:
            del moments[0]  # The first forward may still broadcast them.
        return ((at, *self._differ(ours, theirs, at, by_design=by_design)) for at in moments)

    def _differ(
        self, ours: Weight, theirs: Weight, moment: Moment, *, by_design: bool
    ) -> tuple[bool, Divergence | None]:
        has_bytes = moment in ours.digests and moment in theirs.digests
        if has_bytes and ours.digests[moment] == theirs.digests[moment]:
            return False, None
        nodes = (ours.history[moment], theirs.history[moment])
        difference = self._pair.values.difference(*nodes, by_design=by_design)
        return bool(difference) or (has_bytes and not by_design), difference
