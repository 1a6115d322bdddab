"""Notes the data that a DTensor's placement says is the same on several ranks."""

from collections.abc import Iterator

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from meshtrace._torch import frames
from meshtrace._torch.dispatch import fake_mode_is_on, in_backward, local_part
from meshtrace.capture.events import GraphCompiled, RegionEntered, SubclassOp
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.capture.provenance.weights import shard_of
from meshtrace.capture.sites import Region
from meshtrace.ir.lineage import DATA, LEARNT, Ranks
from meshtrace.loop_checks.replicas.inputs import Claim, Claims
from meshtrace.tracing.rank import Rank, RankObserver

_MAX_CLAIMS = 64


class ReplicatedInputs(RankObserver):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._provenance = rank.capture.observer(Provenance)
        self._claims: dict[tuple[int, Ranks], Claim] = {}
        #: The inputs that a region calls replicated, each with its place and those groups.
        self._wrapped: dict[Region, list[tuple[int, list[Ranks]]]] = {}

    def on_op(self, event: SubclassOp) -> None:
        if len(event.tensors) > 1 and any(each.requires_grad for each in event.tensors):
            for tensor in (each for each in event.tensors if not each.requires_grad):
                self._claim(tensor, _groups_of(tensor))

    def on_graph(self, event: GraphCompiled) -> None:
        if event.kind == "dynamo":
            self._wrapped[event.region] = list(_wrapped_inputs(event.module.graph))

    def on_region(self, event: RegionEntered) -> None:
        for tensor in (each for each in event.inputs if isinstance(each, DTensor)):
            self._claim(tensor, _groups_of(tensor))
        for place, groups in self._wrapped.get(event.call.region, ()):
            if isinstance(given := event.inputs[place], torch.Tensor):
                self._claim(given, groups)

    def _claim(self, tensor: torch.Tensor, groups: list[Ranks]) -> None:
        is_due = self.rank.plan.steps and self.rank.steps.current and not in_backward()
        if not (groups and is_due) or tensor.requires_grad or fake_mode_is_on():
            return
        contents, local = self._provenance.contents, local_part(tensor)
        node = contents.value(local)
        if contents.nodes[node].traits & (DATA | LEARNT) != DATA:
            return
        for members in (each for each in groups if (node, each) not in self._claims):
            if len(self._claims) < _MAX_CLAIMS:
                digest = None if self.stream.is_made_up(local) else digest_of_values(local)
                where = (frames.own_line(), self.stream.site().module)
                self._claims[node, members] = Claim(members, node, digest, *where)
                self._provenance.also_needed.append(node)

    def report(self) -> Claims:
        self.rank.hints.groups_to_compare += {each.members: None for each in self._claims.values()}
        return Claims(list(self._claims.values()))


def _groups_of(tensor: object) -> list[Ranks]:
    replicas = shard_of(tensor)[2] if isinstance(tensor, DTensor) else ()
    return [members for members, _ in replicas if len(members) > 1]


def _wrapped_inputs(graph: fx.Graph) -> Iterator[tuple[int, list[Ranks]]]:
    for place, given in enumerate(graph.find_nodes(op="placeholder")):
        if isinstance(given.meta.get("example_value"), DTensor):
            continue
        for user in (
            each
            for each in given.users
            if "from_local" in str(getattr(each.target, "__name__", ""))
        ):
            yield place, _groups_of(user.meta.get("example_value"))
