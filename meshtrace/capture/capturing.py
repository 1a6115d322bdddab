"""Connecting the sources of events with a rank's observers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import TypeVar

from meshtrace._torch import patches
from meshtrace._torch.kernels import intercepting_collectives
from meshtrace._torch.modes import in_new_threads
from meshtrace._torch.patching import together
from meshtrace.capture.call_counts import CallCounts
from meshtrace.capture.dispatching import WatchingMode
from meshtrace.capture.events import Redistribution, StepStarted
from meshtrace.capture.redistributes import watching_redistributes
from meshtrace.capture.schedule import ScheduleWriter
from meshtrace.capture.stream import Observer, Stream
from meshtrace.capture.waits import Waits
from meshtrace.ir.journal import JournalEntry

Watcher = TypeVar("Watcher", bound=Observer)


class Capture:
    """``building`` and ``step`` go inside ``installed``, in this order."""

    def __init__(self, stream: Stream, *first: Observer) -> None:
        self.stream = stream
        self._schedule = ScheduleWriter(stream)
        self._observers = [*first, self._schedule, CallCounts(stream)]

    def add(self, observer: Watcher) -> Watcher:
        self._observers.append(observer)
        return observer

    def observer(self, kind: type[Watcher]) -> Watcher:
        return next(each for each in self._observers if isinstance(each, kind))

    def keep_only(self, observers: Sequence[Observer]) -> None:
        """Stop all other observers, for a step that is run again. The journal goes on."""
        kept = [self._schedule, *observers]
        for observer in self._observers:
            if observer not in kept:
                observer.stop()
        self._observers = kept

    def go_on(self) -> None:
        """Stop the observers that watch only the traced steps."""
        self.keep_only([each for each in self._observers if each.goes_on])
        self.stream.in_step, self.stream.wants_subclass_results = True, False
        self.stream.is_later = True
        for observer in self._observers:
            observer.after_traced_steps()

    def settle_waits(self) -> None:
        """Note the waits that are never seen, such as DDP's, for all calls so far."""
        self._waits.settle()

    def installed(self, *, threads: bool) -> AbstractContextManager[None]:
        """Put the hooks in place.

        With ``threads``, threads that start inside the block are watched too.
        """
        stream = self.stream
        self._waits = Waits(stream)
        self._mode = WatchingMode(stream, self._waits)
        return together(
            stream.groups.watching(),
            patches.TENSOR_SWAPS.applied(_finding_no_references),
            in_new_threads(self._mode) if threads else nullcontext(),
            watching_redistributes(stream) if stream.is_heard(Redistribution) else nullcontext(),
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
        self.stream.notes.journal.add(JournalEntry(finished=True))

    def finish(self) -> None:
        """Tell the observers that the step is over.

        ``step`` calls this, and so does a rank that is stopped inside it.
        """
        self._waits.finish()
        for observer in self._observers:
            observer.finish()


def _finding_no_references(weakref: ModuleType) -> SimpleNamespace:
    return SimpleNamespace(**{**vars(weakref), "getweakrefs": lambda _: []})
