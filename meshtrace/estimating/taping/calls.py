"""Writes the starts of collectives, the waits for them, and the memory that they use."""

from collections.abc import Callable, Sequence

from meshtrace._torch.comm_ops import input_tensors, output_tensors, tensors_in
from meshtrace._torch.dispatch import (
    in_backward,
)
from meshtrace.capture import events
from meshtrace.estimating.taping import host_costs
from meshtrace.estimating.taping.buffers import Buffer, Buffers
from meshtrace.estimating.taping.places import Places
from meshtrace.estimating.taping.streams import Streams
from meshtrace.estimating.taping.tape import (
    Start,
    Sync,
    TapeEntry,
    Wait,
)
from meshtrace.estimating.taping.writer import Writer
from meshtrace.ir.cost import total_bytes


class Calls:
    def __init__(
        self, writer: Writer, streams: Streams, buffers: Buffers, places: Places, *, has_gpus: bool
    ) -> None:
        self._writer, self._streams, self._buffers = writer, streams, buffers
        self._places, self._has_gpus = places, has_gpus
        #: The calls of DDP's reducer, with their buckets. It waits for them in C++, before it
        #: copies a bucket back or else at the end of the backward.
        self.reducing: dict[int, Buffer | None] = {}

    def end_backward(self) -> None:
        if self.reducing and not in_backward():
            self.wait_for_buckets(list(self.reducing.values()))

    def wait_for_buckets(self, buckets: Sequence[Buffer | None]) -> None:
        for number in [number for number, each in self.reducing.items() if each in buckets]:
            self._writer.write(Wait(self._streams.current(), number))
            del self.reducing[number]

    def see_start(self, event: events.CallStarted, write: Callable[[TapeEntry], None]) -> None:
        self.end_backward()
        stream = self._streams.current()
        self._writer.launch += host_costs.COLLECTIVE
        for number, call in zip(event.indices, event.collectives, strict=True):
            write(Start(stream, number, call))
            if call.wait is not None:
                write(Wait(stream, number))
                if call.kind == "barrier":
                    write(Sync(stream))
            elif call.cause and call.cause.by == "DDP" and in_backward():
                buckets = map(self._buffers.find, input_tensors(event.arguments))
                self.reducing[number] = next(buckets, None)

    def see_return(self, event: events.CallReturned) -> None:
        call = event.call
        tensors = [*tensors_in(event.result), *output_tensors(call.arguments)]
        if call.op.namespace == "c10d":
            tensors += input_tensors(call.arguments)
        for tensor in tensors:
            buffer = self._buffers.see(tensor, lambda: self._places.here(call.site))
            if buffer and buffer.allocation.use in ("activations", "other"):
                buffer.allocation.use = "communication"
        for each in () if self._has_gpus else call.collectives:
            # gloo works on a copy of the whole.
            whole = {"all_gather": each.outputs, "reduce_scatter": each.inputs}.get(each.kind, ())
            if size := total_bytes(whole):
                self._buffers.borrow(size, self._places.here(call.site), "communication")
