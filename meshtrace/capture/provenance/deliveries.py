"""How each collective moves values."""

from collections import Counter
from functools import cache

import torch
import torch.distributed as dist

from meshtrace._torch import comm_ops, frames
from meshtrace._torch.c10d import members_of
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.groups import channel_of
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.capture.provenance.contents import Contents, Pieces, Place
from meshtrace.ir.lineage import Delivery, Form, Ranks


class Deliveries:
    def __init__(self, contents: Contents, rank: int, counts: Counter[int]) -> None:
        self._contents, self._rank, self._counts = contents, rank, counts
        self._known = cache(self._identify)
        self.groups: dict[Ranks, None] = {}
        self.transfers: list[str] = []
        self.exchanged: set[int] = set()
        self.broadcast: dict[int, Ranks] = {}

    def _identify(self, group: dist.ProcessGroup) -> tuple[Ranks, int, int]:
        members = members_of(group)
        self.groups[members] = None
        return members, members.index(self._rank), hash((members, channel_of(group)))

    def follow(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        contents, bound = self._contents, comm_ops.bind(op, args, kwargs)
        members, position, lane = self._known(comm_ops.group_of(bound))
        inputs = comm_ops.input_tensors(bound)
        messages = list(comm_ops.messages(op, bound, len(members)))
        if comm_ops.role_of(op) in ("send", "recv", "batch"):
            for message, tensor in zip(messages, inputs, strict=False):
                self.transfers.append(message.kind)
                if message.kind == "recv":
                    contents.write(tensor, Pieces((1,), (contents.unknown(),)))
                self.exchanged.add(contents.value(tensor))
            return
        self._counts[lane] += 1
        kind, is_root = messages[0].kind, messages[0].root in (None, position)
        if kind == "barrier" or (kind in ("reduce", "gather") and not is_root):
            return
        if op.namespace == "c10d":
            targets = comm_ops.output_tensors(bound) or inputs
        else:
            targets = comm_ops.tensors_in(result)
        number = hash((lane, self._counts[lane]))
        delivery = Delivery(kind, members, position, number, not is_root, messages[0].reduce)
        name, place = hash((kind, messages[0].reduce)), Place()
        for at, (target, sent) in enumerate(
            zip(targets, self._sent(delivery, inputs, len(targets)), strict=True)
        ):
            operands: list[tuple[int, ...]] = [(node,) for node in sent.nodes] or [()]
            nodes = [
                contents.add(Form.DELIVERED, name, each, indices=at, delivery=delivery, place=place)
                for each in operands
            ]
            self.exchanged.update(sent.nodes, nodes)
            self.broadcast |= dict.fromkeys(sent.nodes if kind == "broadcast" else (), members)
            arrived = sent._replace(nodes=nodes)
            if kind == "all_gather" and len(inputs) == len(targets) and self._is_flat(target):
                traits = contents.nodes[nodes[0]].traits
                others = contents.add(
                    Form.DELIVERED, name, indices=at, traits=traits, delivery=delivery
                )
                arrived = _among(arrived, others, delivery, inputs[at].numel())
            contents.write(target, arrived, fills_gaps=True)

    def _is_flat(self, target: torch.Tensor) -> bool:
        """Return whether a gather fills a buffer of many tensors, end to end, as in ZeRO.

        The other members' shares are then of other tensors than this rank's own. FSDP has a part
        of each tensor in each share.
        """
        contents = self._contents
        if not contents.is_known(target) or any(map(frames.FSDP.runs, frames.torchs_callers())):
            return False
        return len((held := contents.pieces(target)).nodes) > 1 and held.rows == 1

    def _sent(self, delivery: Delivery, inputs: list[torch.Tensor], targets: int) -> list[Pieces]:
        """Return the pieces of this rank's own that go into each result."""
        contents, kind, count = self._contents, delivery.kind, len(delivery.members)
        if delivery.is_passive or not inputs:
            return [Pieces((1,), ())] * targets
        if kind == "reduce_scatter" and len(inputs) == targets:
            return [contents.pieces(each, (delivery.position, count)) for each in inputs]
        sent = list(map(contents.pieces, inputs))
        if "gather" in kind and len(inputs) == targets:
            return [each._replace(rows=each.rows * count) for each in sent]
        if "gather" in kind:
            return [sent[at % len(sent)] for at in range(targets)]
        if kind in ("all_reduce", "reduce", "broadcast") and len(inputs) == targets:
            return sent
        return [
            Pieces((1,), (contents.joined([n for each in sent for n in each.nodes]),))
        ] * targets


def _among(own: Pieces, others: int, delivery: Delivery, width: int) -> Pieces:
    """Return a rank's own share of a gather, with one node for the shares before and after it."""
    after = len(delivery.members) - 1 - delivery.position
    middle = zip(own.sizes, own.nodes, strict=True) if own.nodes[1:] else [(width, own.nodes[0])]
    runs = [(delivery.position * width, others), *middle, (after * width, others)]
    return Pieces([size for size, _ in runs if size], [node for size, node in runs if size])
