"""The gatekeeper's loop body on Linux: take a stopped call, find its view, and answer it."""

import contextlib
import errno
import resource
import signal
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from meshtrace.machine.files.operations import Operations
from meshtrace.machine.files.overlay import Overlay
from meshtrace.machine.files.refusals import Refused, report
from meshtrace.machine.files.views import View
from meshtrace.tracing.fence.kernel import files, network
from meshtrace.tracing.fence.kernel.calls import Call, share_a_core
from meshtrace.tracing.fence.kernel.filters import VIEW_LIMIT, number_of

#: An overlay that is dropped is built again from its logs if it is needed.
_OVERLAYS_KEPT = 1024
_LONGEST_COMMAND = 200
#: After so many calls in a row, a thread counts as the only one that is busy.
_CALLS_IN_A_ROW = 32


class Answering:
    def __init__(self, root: str) -> None:
        self._root = root
        #: For each listener: the thread of its last call, and how many that has made in a row.
        self._streaks: dict[int, tuple[int, int]] = {}
        self._file_answers = _by_number(files.ANSWERS)
        self._socket_answers = _by_number(network.ANSWERS)
        self._operations = lru_cache(_OVERLAYS_KEPT)(self._new_operations)
        #: The inodes of the sockets of the hub's proxies, which every run may connect to.
        self.proxies: set[int] = set()
        self._own: dict[str, network.OwnSockets] = defaultdict(network.OwnSockets)

    def _new_operations(self, number: int) -> Operations | None:
        view = View.load(self._root, number)
        return None if view is None else Operations(Overlay(view))

    def answer(self, listener: int, first: View) -> None:
        """Answer one stopped call. ``first`` is the view of the process that made the listener.

        A signal that interrupts the handing over of a descriptor would leave the call with 0.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            self._take_a_call(listener, first)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _take_a_call(self, listener: int, first: View) -> None:
        try:
            call = Call(listener)
        except FileNotFoundError:
            return  # A signal has ended the call.
        self._follow_streak(listener, call.pid)
        with call:
            try:
                number = resource.prlimit(call.pid, VIEW_LIMIT)[0]
                operations = self._operations(number) or self._operations(first.number)
                if operations is None:
                    return call.fail(errno.EPERM)  # Its run is over.
                self._answer(call, operations)
            except OSError as error:
                call.fail(error.errno or errno.EIO)
            except Exception:
                traceback.print_exc()
                call.fail(errno.EIO)

    def _follow_streak(self, listener: int, thread: int) -> None:
        """Share a core with a thread that calls alone. That halves the time of each call.

        With several callers it would pull them all onto one core.
        """
        last, before = self._streaks.get(listener, (0, 0))
        now = before + 1 if thread == last else 0
        self._streaks[listener] = (thread, now)
        if (now >= _CALLS_IN_A_ROW) != (before >= _CALLS_IN_A_ROW):
            share_a_core(listener, is_on=now >= _CALLS_IN_A_ROW)

    def _answer(self, call: Call, operations: Operations) -> None:
        view = operations.overlay.view
        operations.overlay.catch_up()
        try:
            if answer := self._file_answers.get(call.number):
                return answer(files.FileCall(call, operations), *call.arguments)
            own = self._own[view.run]
            own.inodes |= self.proxies
            socket_call = network.SocketCall(call, operations, own)
            self._socket_answers[call.number](socket_call, *call.arguments)
        except Refused as refused:
            report(view, refused, *_origin_of(call, view))
            raise


def _by_number(answers: dict[str, Callable[..., None]]) -> dict[int, Callable[..., None]]:
    return {number_of(name): answer for name, answer in answers.items()}


def _origin_of(call: Call, view: View) -> tuple[str | None, str | None]:
    """Return the user's line and, for a subprocess, its command. ``attempts`` logs the lines."""
    command = Path(f"/proc/{call.pid}/cmdline").read_bytes()
    attempts = view.lines().read()[::-1]
    with contextlib.suppress(OSError):
        if command == Path("/proc/self/cmdline").read_bytes():  # It is a fork of the server.
            is_connecting = call.number in _by_number(network.ANSWERS)
            own = (line for thread, line in attempts if thread == call.pid and is_connecting)
            return next(own, None), None
    words = command.replace(b"\0", b" ").decode(errors="replace").strip()
    started = next((line for thread, line in attempts if thread is None), None)
    return started, words if len(words) < _LONGEST_COMMAND else f"{words[:_LONGEST_COMMAND]}..."
