"""Following the streams that FSDP works on. The CPU's do nothing, but are used as a GPU's are."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.patching import together
from meshtrace.estimating.taping.tape import MAIN_STREAM, Await, Record, TapeEntry


class Streams:
    def __init__(self, write: Callable[[TapeEntry], None]) -> None:
        self._write = write
        self._numbers: dict[object, int] = {torch.cpu.current_stream(): MAIN_STREAM}
        self._events: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._next_event = itertools.count()

    def current(self) -> int:
        return self._number(None)

    def _number(self, stream: object) -> int:
        return self._numbers.setdefault(stream or torch.cpu.current_stream(), len(self._numbers))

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
