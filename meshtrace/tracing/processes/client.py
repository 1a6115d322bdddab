"""The caller's handles on the server, a loader and a rank."""

import atexit
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, Self

from meshtrace.errors import MeshtraceError
from meshtrace.worker.protocol import BOOT, LoaderRequest
from meshtrace.worker.tasks import Result, Task

Progress = Callable[[str], None]
TICK = 0.25
_LOAD_SECONDS = 600

#: A GPU context does not survive a fork, and no rank needs one.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Child:
    """A fork that has been sent its request. Closing it kills it."""

    def __init__(self, parent: socket.socket, request: LoaderRequest | Task[Any]) -> None:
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

    def ask_for_stack(self) -> None:
        self._status_text = b""
        with contextlib.suppress(OSError):
            self.status.sendall(b"?")

    def stack(self, timeout: float = 1.0) -> str:
        """What faulthandler wrote, after ``ask_for_stack`` or a crash."""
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
            self.channel.close()
            self.socket.close()
            self.status.close()


class _Server:
    def __init__(self, settings: dict[str, str]) -> None:
        if not hasattr(os, "fork"):
            raise MeshtraceError("tracing forks its ranks, so it needs Linux, macOS or WSL")
        self.settings = settings
        self.ready = False
        #: Once a trace has needed Inductor, later ones find it loaded.
        self.needs_inductor = False
        self.control, far = socket.socketpair()
        with far:
            far.setblocking(True)
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", BOOT, str(far.fileno()), *filter(None, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[far.fileno()],
                env=os.environ | settings | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the caller, which then cleans up.
            )

    def stop(self) -> None:
        self.control.close()
        try:
            self.process.wait(2 if self.ready else 0)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


_servers: list[_Server] = []
_lock = threading.Lock()


def warm_server(env: Mapping[str, str] | None = None) -> _Server:
    """torch reads its variables once, on import, so other values need another server."""
    settings = {
        name: value
        for name, value in {**os.environ, **(env or {})}.items()
        if name.startswith(("TORCH", "PYTORCH")) and name != "TORCHINDUCTOR_CACHE_DIR"
    }
    with _lock:
        for server in _servers:
            if server.settings == settings and server.process.poll() is None:
                return server
        _servers.append(_Server(settings))
        return _servers[-1]


def expect_inductor() -> None:
    for server in _servers:
        server.needs_inductor = True


@atexit.register
def stop_servers() -> None:
    while _servers:
        _servers.pop().stop()


def _forget_servers() -> None:
    while _servers:
        _servers.pop().control.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_servers)


class Loader(Generic[Result]):
    """A process that has performed a task, whose value is ``result``, and can fork ranks."""

    def __init__(
        self,
        task: Task[Result],
        *,
        label: str,
        progress: Progress,
        for_real_ranks: bool,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """``env`` has a job's own variables, some of which torch must find when it is imported."""
        server = warm_server(env)
        if server.needs_inductor:
            with contextlib.suppress(OSError):
                server.control.sendall(b"i")
        environment = os.environ | _ENVIRONMENT
        request = LoaderRequest(os.getcwd(), list(sys.path), environment, for_real_ranks, task)
        self._child = Child(server.control, request)
        self._ranks: list[Child] = []
        try:
            deadline = time.monotonic() + _LOAD_SECONDS
            while not self._child.channel.poll(TICK):
                progress(f"loading {label}")
                if time.monotonic() > deadline:
                    raise MeshtraceError(
                        f"cannot load {label}: importing it took over {_LOAD_SECONDS} s"
                    )
            try:
                answer = self._child.channel.recv()
            except (EOFError, ConnectionError):
                cause = self._child.cause_of_death()
                raise MeshtraceError(f"cannot load {label}: the process {cause}") from None
            server.ready = True
            if isinstance(answer, MeshtraceError):
                raise answer
            self.result: Result = answer.result
        except BaseException:
            if not server.ready:
                server.stop()
            self.close()
            raise

    def fork(self, task: Task[Any]) -> Child:
        self._ranks = [rank for rank in self._ranks if not rank.channel.closed]
        self._ranks.append(Child(self._child.socket, task))
        return self._ranks[-1]

    def end_ranks(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.close()

    def close(self) -> None:
        try:
            self.end_ranks()
        finally:
            self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
