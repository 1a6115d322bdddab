"""The process that user's code runs in: a loader, or a rank, which inherits its loader's state."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.plans import lazy
from meshtrace.tracing.processes.protocol import Activity, Done

if TYPE_CHECKING:
    from meshtrace.tracing.fence.inside import Fence


class Process:
    #: None for the user's own real runs, and for the doctor.
    fence: "Fence | None" = None
    has_gpus = False

    def connect(self, channel: Connection) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self.has_finished = self.is_muted = False
        #: The process that is the rank. A child that the script forks is none, and a trial is.
        self.pid = os.getpid()

    def send(self, message: object) -> None:
        if not (self.has_finished or self.is_muted) and self.pid == os.getpid():
            with self._lock:
                self._channel.send(message)

    @contextmanager
    def ending_children(self) -> Iterator[None]:
        """End a child of the script's where it leaves the block, as Python would end it."""
        status = 0
        try:
            yield
        except BaseException as error:
            if self.pid == os.getpid():
                raise
            code = error.code if isinstance(error, SystemExit) else error
            status = code or 0 if isinstance(code, int | None) else 1
            if isinstance(code, BaseException):
                traceback.print_exc()
        if self.pid != os.getpid():
            sys.stdout.flush()
            os._exit(status)

    def receive(self) -> Any:
        return self._channel.recv()

    def say(self, activity: str, *, waits_for_peers: bool = False) -> None:
        """Tell the caller what this rank is doing now."""
        self.send(Activity(activity, waits_for_peers))

    def finish(self, outcome: Done | Failure) -> None:
        """Send the last message. Nothing that the process does afterwards reaches the caller."""
        self.send(outcome)
        self.has_finished = True

    def fail(self, error: BaseException) -> None:
        if self.fence:
            self.fence.note_failure(str(error))
        try:
            diagnosis = _DIAGNOSE(error)
        except Exception:
            diagnosis = None  # The rank's objects may be half built, and its error is what counts.
        self.finish(Failure.of(error, diagnosis, has_gpus=self.has_gpus))


_DIAGNOSE = lazy("tracing.failures.diagnoses:diagnose")
#: There is one, and each fork has its own copy.
this_process = Process()
