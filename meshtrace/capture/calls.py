"""Describing a communication op as the collectives of a schedule."""

import msgspec
from torch import fx

from meshtrace._torch import comm_ops
from meshtrace._torch.comm_ops import Message, Shaped
from meshtrace._torch.dispatch import OpOverload, in_backward
from meshtrace._torch.modes import Args, Kwargs
from meshtrace.capture.causes import cause_here
from meshtrace.capture.events import CallStarted
from meshtrace.capture.sites import in_compiled_code, is_recomputing
from meshtrace.capture.stream import Stream
from meshtrace.capture.symbols import Symbols, constant_size
from meshtrace.ir import Collective, TensorType


class CallReader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._symbols = Symbols()

    def read(self, op: OpOverload, args: Args, kwargs: Kwargs) -> CallStarted:
        stream, arguments = self._stream, comm_ops.bind(op, args, kwargs)
        group = comm_ops.group_of(arguments)
        span, site, running = stream.groups.span(group), stream.site(), stream.under_way.node
        node = running if running is not None and running.node.target is op else None
        actual = symbolic = list(comm_ops.messages(op, arguments, span.size))
        if node is not None:
            given = fx.node.map_arg((node.node.args, node.node.kwargs), lambda n: n.meta.get("val"))
            symbolic = list(comm_ops.messages(op, comm_ops.bind(op, *given), span.size))
        cause = cause_here(op) if node is None else node.cause
        if cause and in_backward() and is_recomputing():
            cause = msgspec.structs.replace(cause, recomputed=True)
        compiled = running is not None or in_compiled_code()
        collectives = [
            Collective(
                kind=message.kind,
                axes=span.axes,
                ranks=span.ranks,
                channel=span.channel,
                phase="backward" if in_backward() else "forward",
                compiled=compiled,
                module=site.module,
                source=site.source,
                cause=cause,
                reduce=message.reduce,
                inputs=tuple(map(self._tensor_type, message.inputs, in_graph.inputs)),
                outputs=tuple(map(self._tensor_type, message.outputs, in_graph.outputs)),
                root=message.root,
                peer=message.peer,
                tag=message.tag,
                splits=_uneven_splits(message),
                wait=None if comm_ops.is_asynchronous(op, arguments) else 0,
            )
            for message, in_graph in zip(actual, symbolic, strict=True)
        ]
        start = len(stream.notes.journal.collectives)
        indices = range(start, start + len(collectives))
        redistribution = stream.under_way.redistribution
        return CallStarted(op, arguments, group, collectives, indices, site, node, redistribution)

    def _tensor_type(self, actual: Shaped, in_graph: Shaped) -> TensorType:
        values = tuple(map(constant_size, actual.shape))
        shape = tuple(
            self._symbols.text(size) if value is None or constant_size(size) is None else value
            for size, value in zip(in_graph.shape, values, strict=True)
        )
        dtype = str(actual.dtype).removeprefix("torch.")
        return TensorType(dtype, shape, None if shape == values else values)


def _uneven_splits(
    message: Message,
) -> tuple[tuple[int | None, ...], tuple[int | None, ...]] | None:
    if message.splits is None:
        return None
    sent, received = (tuple(map(constant_size, side)) for side in message.splits)
    return (sent, received) if None in sent + received or len({*sent, *received}) > 1 else None
