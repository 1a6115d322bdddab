"""Connecting the sources of events with a world's observers."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from meshtrace._torch.kernels import intercepting_collectives
from meshtrace._torch.modes import in_new_threads, off_while_compiling
from meshtrace._torch.patching import together
from meshtrace.capture.dispatching import WatchingMode
from meshtrace.capture.events import Redistribution, StepStarted, ValueRead
from meshtrace.capture.redistributes import watching_redistributes
from meshtrace.capture.stream import Observer, Stream
from meshtrace.capture.value_reads import watching_value_reads
from meshtrace.capture.waits import Waits
from meshtrace.ir.journal import Entry

Kind = TypeVar("Kind", bound=Observer)


class Capture:
    """``building`` and ``step`` go inside ``installed``, in this order."""

    def __init__(self, stream: Stream, observers: Iterable[type[Observer]]) -> None:
        self.stream = stream
        self._observers = [kind(stream) for kind in observers]
        self._waits = Waits(stream)
        self._mode = WatchingMode(stream, self._waits)

    def observer(self, kind: type[Kind]) -> Kind:
        return next(each for each in self._observers if isinstance(each, kind))

    def keep_only(self, kinds: tuple[type[Observer], ...]) -> None:
        """For a step that is run again, of which the other observers are to know nothing."""
        for observer in self._observers:
            if not isinstance(observer, kinds):
                self.stream.stop_listening(observer)
        self._observers = [each for each in self._observers if isinstance(each, kinds)]

    def installed(self, *, threads: bool) -> AbstractContextManager[None]:
        stream = self.stream
        return together(
            off_while_compiling(),
            in_new_threads(self._mode) if threads else nullcontext(),
            watching_redistributes(stream) if stream.is_heard(Redistribution) else nullcontext(),
            watching_value_reads(stream) if stream.is_heard(ValueRead) else nullcontext(),
            *(observer.installed() for observer in self._observers),
        )

    def building(self) -> AbstractContextManager[None]:
        return together(*(observer.building() for observer in self._observers))

    @contextmanager
    def step(self) -> Iterator[None]:
        with (
            self.stream.sites.marking_autograd_nodes(),
            self._waits.watching(),
            intercepting_collectives(self._mode.run_unseen),
            self._mode,
        ):
            self.stream.in_step = True
            try:
                self.stream.emit(StepStarted())
                yield
                self.finish()
            finally:
                self.stream.in_step = False
        self.stream.notes.journal.add(Entry(finished=True))

    def finish(self) -> None:
        """``step`` calls this at its end. It is also for a rank that is stopped inside it."""
        self._waits.finish()
        for observer in self._observers:
            observer.finish()
