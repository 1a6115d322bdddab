"""Describing a communication op as the collectives of a schedule."""

import dataclasses
from typing import Literal

import msgspec
import torch.distributed as dist
from torch import fx

from meshtrace._torch import comm_ops, frames
from meshtrace._torch.comm_ops import Message, Shaped
from meshtrace._torch.dispatch import OpOverload, in_backward
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.capture import call_attributes
from meshtrace.capture.causes import cause_here
from meshtrace.capture.events import CallStarted
from meshtrace.capture.members import MemberNode
from meshtrace.capture.sites import Site, in_compiled_code, is_recomputing
from meshtrace.capture.stream import Stream
from meshtrace.capture.symbols import Symbols, constant_size, upper_bound
from meshtrace.ir import Collective, TensorType
from meshtrace.ir.collective import Cause, Member
from meshtrace.ir.modules import enclosing_module


class CallReader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._symbols = Symbols()
        self._batches = call_attributes.Batches()

    def read(self, op: OpOverload, args: Args, kwargs: Kwargs, *, is_hidden: bool) -> CallStarted:
        stream, arguments = self._stream, comm_ops.bind(op, args, kwargs)
        group = comm_ops.group_of(arguments)
        span, site, running = stream.groups.span(group), stream.site(), stream.under_way.node
        node = running if running is not None and running.node.target is op else None
        actual = symbolic = list(comm_ops.messages(op, arguments, span.size))
        if node is not None:
            given = fx.node.map_arg((node.node.args, node.node.kwargs), lambda n: n.meta.get("val"))
            symbolic = list(comm_ops.messages(op, comm_ops.bind(op, *given), span.size))
        cause = cause_here(op) if node is None else node.cause
        if op.namespace == "c10d" and node is None and frames.is_called_by_autograd():
            # Only DDP's reducer is a hook in C++. It belongs to no op of the forward.
            site = Site("", frames.user_line() or site.source, caller=frames.own_line())
            cause = Cause("direct", by="DDP")
        if cause and in_backward() and is_recomputing():
            cause = msgspec.structs.replace(cause, recomputed=True)
        compiled = running is not None or in_compiled_code()
        backend = call_attributes.backend_of(
            group, comm_ops.input_tensors(arguments), stream.fake_backend
        )
        asynchronous = call_attributes.asked_for_a_handle(op, arguments)
        batches = self._batch_places(op, group, len(actual))
        members = tuple(self._member(*each, span.size) for each in node.members) if node else ()
        if members:
            site = dataclasses.replace(site, module=enclosing_module(m.module for m in members))
        collectives = [
            Collective(
                kind=message.kind,
                axes=span.axes,
                ranks=span.ranks,
                layout=span.layout,
                pickled=op.namespace == "c10d" and frames.sends_objects(),
                channel=span.channel,
                phase="backward" if in_backward() else "forward",
                compiled=compiled,
                module=site.module,
                source=site.lines[0],
                library=site.lines[1],
                cause=cause,
                reduce=message.reduce,
                inputs=tuple(map(self._tensor_type, message.inputs, in_graph.inputs)),
                outputs=tuple(map(self._tensor_type, message.outputs, in_graph.outputs)),
                root=_within(span.size, message.root),
                peer=_within(span.size, message.peer),
                tag=message.tag,
                splits=_uneven_splits(message),
                position=group.rank() if _is_uneven(message) else None,
                scale=call_attributes.scale_of(message.reduce, arguments),
                asynchronous=asynchronous,
                batch=batch,
                backend=backend,
                members=members,
                wait=None if comm_ops.is_asynchronous(op, arguments) else 0,
            )
            for message, in_graph, batch in zip(actual, symbolic, batches, strict=True)
        ]
        start = len(stream.notes.journal.collectives)
        indices = range(start, start + len(collectives))
        redistribution = stream.under_way.redistribution
        return CallStarted(
            op, arguments, group, collectives, indices, site, node, redistribution, is_hidden
        )

    def _member(self, node: MemberNode, site: Site, cause: Cause | None, size: int) -> Member:
        message = next(iter(comm_ops.messages(node.op, node.arguments, size)))
        inputs, outputs = (
            tuple(self._tensor_type(each, each) for each in side)
            for side in (message.inputs, message.outputs)
        )
        return Member(inputs, outputs, site.module, site.lines[0], cause, site.lines[1])

    def _batch_places(
        self, op: OpOverload, group: dist.ProcessGroup, count: int
    ) -> list[Literal["starts", "joins"] | None]:
        if (role := comm_ops.role_of(op)) in ("send", "recv"):
            return [self._batches.place(group)]
        self._batches.end()
        return ["joins" if n else "starts" for n in range(count)] if role == "batch" else [None]

    def _tensor_type(self, actual: Shaped, in_graph: Shaped) -> TensorType:
        values = tuple(map(constant_size, actual.shape))
        shape = tuple(
            self._symbols.text(size) if value is None or constant_size(size) is None else value
            for size, value in zip(in_graph.shape, values, strict=True)
        )
        dtype = str(actual.dtype).removeprefix("torch.")
        bounds = tuple(
            None if value is not None else upper_bound(*sizes)
            for value, *sizes in zip(values, actual.shape, in_graph.shape, strict=True)
        )
        is_bounded = any(bound is not None for bound in bounds)
        return TensorType(
            dtype, shape, None if shape == values else values, bounds if is_bounded else None
        )


def _within(members: int, position: int | None) -> int | None:
    """Return a position if it is in the group.

    A position outside the group is an ``invalid-call``, and has no place in a schedule.
    """
    return position if position is not None and 0 <= position < members else None


def _is_uneven(message: Message) -> bool:
    shapes = {str(tensor.shape) for tensor in message.inputs}
    return message.kind == "all_to_all" and (len(shapes) > 1 or bool(_uneven_splits(message)))


def _uneven_splits(
    message: Message,
) -> tuple[tuple[int | None, ...], tuple[int | None, ...]] | None:
    if message.splits is None:
        return None
    sent, received = (tuple(map(constant_size, side)) for side in message.splits)
    return (sent, received) if None in sent + received or len({*sent, *received}) > 1 else None
