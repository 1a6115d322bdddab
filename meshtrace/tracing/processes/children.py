"""The caller's handle on one fork: its messages, its stack and its death."""

import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

from meshtrace.errors import MeshtraceError
from meshtrace.tracing.processes.protocol import LoaderRequest, RankRequest, WarmRequest

Progress = Callable[[str], None]
TICK = 0.25
_LOAD_SECONDS = 600


class Child:
    """A fork that has been sent its request. Closing it kills it."""

    def __init__(
        self, parent: socket.socket, request: LoaderRequest | WarmRequest | RankRequest
    ) -> None:
        self.socket, far_channel = socket.socketpair()
        self.status, far_status = socket.socketpair()
        self.channel = Connection(os.dup(self.socket.fileno()))
        self._status_text = b""
        self._ended = False
        for end in (self.socket, far_channel, self.status, far_status):
            end.setblocking(True)  # whatever socket.setdefaulttimeout() says
        # If the parent is dead, the child reads as one that died, which callers handle.
        with far_channel, far_status, contextlib.suppress(OSError):
            socket.send_fds(parent, [b"f"], [far_channel.fileno(), far_status.fileno(), 2])
        with contextlib.suppress(OSError):
            self.channel.send(request)

    @property
    def is_closed(self) -> bool:
        return self.channel.closed

    def _read_status(self, timeout: float) -> bool:
        if self._ended or not wait([self.status], timeout):
            return False
        try:
            data = self.status.recv(1 << 16)
        except ConnectionError:
            data = b""
        self._status_text += data
        self._ended = not data
        return bool(data)

    def drain(self) -> None:
        """Read what a crash has written so far. A deep stack fills the socket, and would block."""
        while self._read_status(0):
            pass

    def ask_for_stack(self) -> None:
        self._status_text = b""
        with contextlib.suppress(OSError):
            self.status.sendall(b"?")

    def stack(self, timeout: float = 1.0) -> str:
        """Return what faulthandler wrote, after ``ask_for_stack`` or a crash."""
        while self._read_status(0.03 if self._status_text else timeout):
            pass
        return self._status_text.decode(errors="replace")

    def cause_of_death(self) -> str:
        while self._read_status(2):
            pass
        found = re.search(rb"\nexit (-?\d+)\n$", self._status_text)
        if not found:
            return "was lost, along with the process that started it"
        code = int(found[1])
        if code >= 0:
            return f"exited with status {code} and no result"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return f"was killed by {name}" + (" (out of memory?)" if name == "SIGKILL" else "")

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.status.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self.channel.closed:
            return
        try:
            self.kill()
            while self._read_status(2):
                pass
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        self.channel.close()
        self.socket.close()
        self.status.close()

    def answer(self, label: str, progress: Progress) -> object:
        """Return the first message.

        It raises EOFError or ConnectionError if the fork ends without one.
        """
        deadline = time.monotonic() + _LOAD_SECONDS
        while not self.channel.poll(TICK):
            self.drain()
            progress(f"loading {label}")
            if time.monotonic() > deadline:
                raise MeshtraceError(f"cannot load {label}: it took over {_LOAD_SECONDS} s")
        return self.channel.recv()
