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
from contextvars import ContextVar
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NamedTuple, Self

from meshtrace.errors import MeshtraceError
from meshtrace.worker.protocol import BOOT, Done, LoaderRequest, Stale, WarmRequest
from meshtrace.worker.tasks import Result, Task

Progress = Callable[[str], None]
TICK = 0.25
_LOAD_SECONDS = 600
_MOST_WARM = 3
#: The file in which loaders note what their workloads read, while somebody watches those.
read_log: ContextVar[str | None] = ContextVar("read_log", default=None)

#: A GPU context does not survive a fork, and no rank needs one.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Child:
    """A fork that has been sent its request. Closing it kills it."""

    def __init__(
        self, parent: socket.socket, request: LoaderRequest | WarmRequest | Task[Any]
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
            self.hang_up()

    def hang_up(self) -> None:
        self.channel.close()
        self.socket.close()
        self.status.close()

    def answer(self, label: str, progress: Progress) -> object:
        """The first message. It raises EOFError or ConnectionError if the fork ends without one."""
        deadline = time.monotonic() + _LOAD_SECONDS
        while not self.channel.poll(TICK):
            progress(f"loading {label}")
            if time.monotonic() > deadline:
                raise MeshtraceError(
                    f"cannot load {label}: importing it took over {_LOAD_SECONDS} s"
                )
        return self.channel.recv()


class _Warm(NamedTuple):
    child: Child
    variables: dict[str, str]


class _Server:
    def __init__(self, settings: dict[str, str]) -> None:
        if not hasattr(os, "fork"):
            raise MeshtraceError("tracing forks its ranks, so it needs Linux, macOS or WSL")
        self.settings = settings
        self.ready = False
        #: Once a trace has needed Inductor, later ones find it loaded.
        self.needs_inductor = False
        #: Copies of it that have made some imports, the last used last. None for one that declined.
        self.warm: dict[str, _Warm | None] = {}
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

    def hang_up(self) -> None:
        for warm in filter(None, self.warm.values()):
            warm.child.hang_up()
        self.control.close()

    def stop(self) -> None:
        self.hang_up()
        try:
            self.process.wait(2 if self.ready else 0)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


_servers: list[_Server] = []
_lock, _warming = threading.Lock(), threading.Lock()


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
        _servers.pop().hang_up()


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
        imports: str = "",
    ) -> None:
        """``env`` has a job's own variables, some of which torch must find when it is imported.

        The task starts with ``imports``, so a process that has made them can be kept for the next.
        """
        server = warm_server(env)
        like_us = (os.getcwd(), list(sys.path), os.environ | _ENVIRONMENT)
        log = read_log.get()
        request = LoaderRequest(*like_us, for_real_ranks, task, (log, label) if log else None)
        self._forks: list[Child] = []
        self._ranks: list[Child] = []
        try:
            answer: object = Stale()
            if imports:
                answer = self._load_warm(
                    server, WarmRequest(*like_us, imports), request, label, progress
                )
            try:
                if isinstance(answer, Stale):
                    answer = self._start(server, server.control, request).answer(label, progress)
            except (EOFError, ConnectionError):
                cause = self._forks[-1].cause_of_death()
                raise MeshtraceError(f"cannot load {label}: the process {cause}") from None
            server.ready = True
            if isinstance(answer, MeshtraceError):
                raise answer
            assert isinstance(answer, Done)
            self.result: Result = answer.result
        except BaseException:
            if not server.ready:
                server.stop()
            self.close()
            raise

    def _start(
        self, server: _Server, parent: socket.socket, request: LoaderRequest | WarmRequest
    ) -> Child:
        if server.needs_inductor:
            with contextlib.suppress(OSError):
                parent.sendall(b"i")
        self._forks.append(Child(parent, request))
        return self._forks[-1]

    def _load_warm(
        self,
        server: _Server,
        wanted: WarmRequest,
        request: LoaderRequest,
        label: str,
        progress: Progress,
    ) -> object:
        """Whatever goes wrong here, the answer is Stale, and a plain loader will meet it again."""
        # pytest names each test in this variable, and no import depends on that.
        key = repr(replace(wanted, environment=wanted.environment | {"PYTEST_CURRENT_TEST": ""}))
        with _warming:
            if key not in server.warm:
                server.warm[key] = None
                with contextlib.suppress(EOFError, ConnectionError):
                    child = self._start(server, server.control, wanted)
                    if isinstance(variables := child.answer(label, progress), dict):
                        server.warm[key] = _Warm(self._forks.pop(), variables)
            if (warm := server.warm.pop(key)) is None:
                server.warm[key] = None
                return Stale()
            answer: object = Stale()
            request = replace(request, environment=request.environment | warm.variables)
            try:
                with contextlib.suppress(EOFError, ConnectionError):
                    answer = self._start(server, warm.child.socket, request).answer(label, progress)
            finally:
                server.warm[key] = warm
            for old in [key] if isinstance(answer, Stale) else list(server.warm)[:-_MOST_WARM]:
                if dropped := server.warm.pop(old):
                    dropped.child.hang_up()
            return answer

    def fork(self, task: Task[Any]) -> Child:
        self._ranks = [rank for rank in self._ranks if not rank.channel.closed]
        self._ranks.append(Child(self._forks[-1].socket, task))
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
            for fork in self._forks:
                fork.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
