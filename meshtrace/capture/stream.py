"""The one stream of a rank's events, and the observers that listen to it."""

import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

import msgspec
import torch

from meshtrace.capture.events import Event, Redistribution, RunningNode
from meshtrace.capture.groups import DeclaredGroups, DetectedGroups
from meshtrace.capture.sites import Site, Sites
from meshtrace.ir import Finding, Graph, remedies
from meshtrace.ir.collective import Backend
from meshtrace.ir.journal import Journal, JournalEntry

E = TypeVar("E", bound=Event)


@dataclass
class Notes:
    """What goes into the rank's part of the trace."""

    journal: Journal
    graphs: list[Graph] = field(default_factory=list)
    #: Axes whose names another mesh gives to other ranks.
    disputed_axes: list[str] = field(default_factory=list)


class _UnderWay(threading.local):
    node: RunningNode | None = None
    redistribution: Redistribution | None = None
    #: Whether a custom op's kernel is being tried out, which is no part of the step.
    is_trial = False


class Stream:
    """Hands each event to those who listen for its type, and tells them where the rank is."""

    def __init__(
        self,
        groups: DeclaredGroups | DetectedGroups,
        journal: Journal,
        fallback_source: str | None,
        *,
        has_weights: bool = True,
        has_real_peers: bool = False,
        fake_backend: Backend = "gloo",
    ) -> None:
        """``fallback_source`` is the line to blame where no frame of the user's is running."""
        self.has_weights, self.has_real_peers = has_weights, has_real_peers
        #: The backend that fake groups stand in for.
        self.fake_backend = fake_backend
        self.groups, self.rank = groups, groups.rank
        self.sites = Sites(fallback_source, finds_models=groups.declared is None)
        self.notes = Notes(journal)
        #: Whether a real tensor's values are stand-ins. Whoever makes those up sets it.
        self.is_made_up: Callable[[torch.Tensor], object] = lambda tensor: False
        #: Gets the name of each call's group first, and may hold the calling thread back.
        self.take_turn: Callable[[str], None] = lambda group: None
        #: How many collectives each group has had, with those that were only replayed.
        self.calls_by_group: Counter[int] = Counter()
        self.in_step = False
        #: Whether the traced steps are over.
        self.is_later = False
        self.under_way = _UnderWay()
        self.wants_subclass_results = False
        self._handlers: dict[type[Event], list[Callable[[Any], None]]] = defaultdict(list)

    def listen(self, kind: type[E], handler: Callable[[E], None]) -> None:
        self._handlers[kind].append(handler)

    def stop_listening(self, observer: object) -> None:
        for handlers in self._handlers.values():
            handlers[:] = (h for h in handlers if getattr(h, "__self__", None) is not observer)

    def is_heard(self, kind: type[Event]) -> bool:
        """Return whether anybody listens for these events, or their source can save the work."""
        return bool(self._handlers[kind])

    def emit(self, event: Event) -> None:
        for handle in () if self.under_way.is_trial else self._handlers[type(event)]:
            handle(event)

    def ask_for_subclass_results(self) -> None:
        """From now on, send SubclassOpRan. That takes each such op through dispatch twice."""
        self.wants_subclass_results = True

    @property
    def is_job(self) -> bool:
        return self.groups.declared is None

    def fitted(self, advice: str) -> str:
        return remedies.fitted(advice, is_job=self.is_job)

    def site(self) -> Site:
        """Return the module and the line of the user's that the rank is at."""
        return self.under_way.node.site if self.under_way.node else self.sites.here()

    def report(
        self, code: str, message: str, source: str | None = None, module: str | None = None
    ) -> None:
        """Add a finding about the step, by default at the line and module that are running."""
        if self.in_step and not self.under_way.is_trial:
            site = self.site()
            # It names no rank, so that ranks that agree write the same journal.
            finding = Finding.of(code, message, source=source or site.source)
            finding = msgspec.structs.replace(finding, module=module or site.module)
            self.notes.journal.add(JournalEntry(finding=finding))


class Observer:
    """One question asked of the stream. What it finds goes into ``stream.notes``.

    A method whose name starts with ``on_`` gets the events that its argument is annotated with::

        class Barriers(Observer):
            def on_call(self, event: CallStarted) -> None:
                if event.collectives[0].kind == "barrier":
                    self.stream.report("barrier", "the step waits for all ranks")
    """

    #: Whether it also watches the steps that are followed after the traced ones.
    goes_on = False

    def __init__(self, stream: Stream) -> None:
        self.stream, self.is_listening = stream, True
        for name, method in inspect.getmembers(type(self), inspect.isfunction):
            if name.startswith("on_"):
                _, argument = inspect.signature(method).parameters
                stream.listen(get_type_hints(method)[argument], getattr(self, name))

    def installed(self) -> AbstractContextManager[object]:
        """Return the observer's own hooks, which are in force while the rank is watched."""
        return nullcontext()

    def building(self) -> AbstractContextManager[object]:
        """Return hooks that are in force only while a program's builder runs."""
        return nullcontext()

    def after_traced_steps(self) -> None:
        """Called on an observer that ``goes_on``, once it has reported on the traced steps."""

    def stop(self) -> None:
        """Stop watching, while the rank goes on."""
        self.is_listening = False
        self.stream.stop_listening(self)

    def finish(self) -> None:
        """Called once the step has returned, and never if it raised."""
