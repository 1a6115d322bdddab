"""Following streams and events. The CPU's do nothing, but FSDP uses them as it does a GPU's."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from meshtrace._torch import cuda, patches
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.patching import together
from meshtrace.estimating.taping import host_costs
from meshtrace.estimating.taping.tape import MAIN_STREAM, Await, EmptyCache, Record, Sync
from meshtrace.estimating.taping.writer import Writer
from meshtrace.machine.gpu import native
from meshtrace.machine.gpu.native import Signal


class Streams:
    def __init__(self, writer: Writer, *, has_gpus: bool) -> None:
        self._writer, self._write, self._has_gpus = writer, writer.write, has_gpus
        self._numbers: dict[object, int] = {
            0 if has_gpus else torch.cpu.current_stream(): MAIN_STREAM
        }
        self._events: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._next_event = itertools.count()

    def current(self) -> int:
        return self._number(
            cuda.current_stream(cuda.current_device()).stream_id if self._has_gpus else None
        )

    def _number(self, stream: object) -> int:
        stream = torch.cpu.current_stream() if stream is None else stream
        return self._numbers.setdefault(stream, len(self._numbers))

    def _on_signal(self, signal: int, event: int, stream: int) -> None:
        if signal in (Signal.RECORD, Signal.AWAIT):
            self._writer.launch += host_costs.EVENT
            self._write((Await if signal else Record)(self._number(stream), event))
        elif signal == Signal.HOST_AWAITS_EVENT:
            self._write(Sync(event=event))
        elif signal == Signal.HOST_AWAITS_STREAM:
            self._write(Sync(self._number(stream)))
        else:
            self._write(EmptyCache() if signal == Signal.EMPTY_CACHE else Sync())

    def _record(self, event: object, stream: object = None) -> None:
        self._events[event] = next(self._next_event)
        self._write(Record(self._number(stream), self._events[event]))

    def _wait(self, event: object, stream: object = None) -> None:
        if event is not None and event in self._events:
            self._write(Await(self._number(stream), self._events[event]))

    def _record_event(self, stream: object) -> object:
        self._record(event := torch.cpu.Event(), stream)
        return event

    def following(self) -> AbstractContextManager[None]:
        if self._has_gpus:
            native.listen(disable_dynamo(lambda *signal: self._on_signal(*signal)))
            return nullcontext()
        methods: dict[str, Callable[..., Any]] = {
            "record": lambda event, stream=None: self._record(event, stream),
            "wait": lambda event, stream=None: self._wait(event, stream),
            "record_event": lambda stream: self._record_event(stream),
            "wait_event": lambda stream, event: self._wait(event, stream),
            "wait_stream": lambda stream, other: self._wait(self._record_event(other), stream),
        }
        return together(
            *(
                patches.STREAMS.applied_at(name, lambda _, new=method: disable_dynamo(new))  # type: ignore[misc]
                for name, method in methods.items()
            )
        )
