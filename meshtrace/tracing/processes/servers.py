"""The servers that the caller keeps, and their warm forks, which have run a file's imports."""

import atexit
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from meshtrace.errors import MeshtraceError
from meshtrace.machine.files.views import View
from meshtrace.machine.programs.installing import install_programs
from meshtrace.tracing.fence.gatekeeper import remove_folder
from meshtrace.tracing.processes.children import Child, Progress
from meshtrace.tracing.processes.leading_imports import Imports
from meshtrace.tracing.processes.protocol import BOOT, Done, LoaderRequest, WarmRequest
from meshtrace.tracing.processes.scratch import Scratch

#: A GPU context does not survive a fork, and no rank needs one.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MOST_WARM = 3
#: torch reads these when it needs them, and not when it is imported.
_READ_LATER = re.compile(r"TORCHINDUCTOR_CACHE_DIR|TORCH(ELASTIC|_NCCL)_\w+|PYTORCH_\w*ALLOC_CONF")


class _Warm(NamedTuple):
    child: Child
    variables: dict[str, str]
    scratch: Scratch


class Server:
    def __init__(self, settings: dict[str, str]) -> None:
        if not hasattr(os, "fork"):
            raise MeshtraceError("tracing forks its ranks, so it needs Linux, macOS or WSL")
        self.settings = settings
        self.ready = False
        #: Once a trace has needed Inductor, later ones find it loaded.
        self.needs_inductor = False
        #: Its warm forks, the most recently used last. None stands for one that declined.
        self._warm: dict[str, _Warm | None] = {}
        self._warming = threading.Lock()
        self.control, far = socket.socketpair()
        #: The scratch folder, which the gatekeeper deletes when it ends.
        self.root = os.path.realpath(tempfile.mkdtemp(prefix="meshtrace-"))
        install_programs(self.root)
        with far:
            far.setblocking(True)
            arguments = (str(far.fileno()), self.root, *filter(None, sys.path))
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", BOOT, *arguments],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[far.fileno()],
                env=os.environ | settings | ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the caller, which then cleans up.
            )

    def fork(self, request: LoaderRequest | WarmRequest, parent: Child | None = None) -> Child:
        """Fork the server, or a warm server that has already run a file's imports."""
        control = parent.socket if parent else self.control
        if self.needs_inductor:
            with contextlib.suppress(OSError):
                control.sendall(b"i")
        return Child(control, request)

    def load_warm(
        self,
        imports: Imports,
        environment: dict[str, str],
        request_in: Callable[[View, dict[str, str]], LoaderRequest],
        label: str,
        progress: Progress,
        *,
        network: bool,
    ) -> tuple[Child, object] | None:
        """Return a loader that is forked from a warm server, and its answer.

        ``request_in`` makes the loader's request from that server's view and the variables that its
        imports have set. If anything goes wrong, this returns None, and a plain loader meets it.
        """
        # pytest names each test in this variable, and no import depends on that.
        key = repr((environment | {"PYTEST_CURRENT_TEST": ""}, imports, network))
        with self._warming:
            if key not in self._warm:
                scratch = Scratch(self.root, environment, network=network)
                where = (imports.cwd, list(imports.path), environment)
                child = self.fork(WarmRequest(*where, imports.source, imports.around, scratch.view))
                variables = _answer_of(child, dict, label, progress)
                (scratch.close if variables is None else scratch.fill_caches)()
                self._warm[key] = None if variables is None else _Warm(child, variables, scratch)
            warm = self._warm[key] = self._warm.pop(key)
            if warm is None:
                return None
            child = self.fork(request_in(warm.scratch.view, warm.variables), warm.child)
            answer = _answer_of(child, (Done, MeshtraceError), label, progress)
            for old in [key] if answer is None else list(self._warm)[:-_MOST_WARM]:
                if dropped := self._warm.pop(old):
                    dropped.child.hang_up()
                    dropped.scratch.close()
            return None if answer is None else (child, answer)

    def hang_up(self) -> None:
        for warm in filter(None, self._warm.values()):
            warm.child.hang_up()
        self.control.close()
        assert self.process.stdin is not None
        self.process.stdin.close()

    def stop(self) -> None:
        """Stop the gatekeeper, which ends all processes below it and deletes the scratch folder."""
        self.hang_up()
        self.process.terminate()  # A fork of the caller's may still hold its stdin open.
        self.process.wait()
        remove_folder(self.root)  # It may have been too young to do that.


def like_the_caller() -> tuple[str, list[str], dict[str, str]]:
    """Return the working folder, the import path and the variables for a loader."""
    return os.getcwd(), list(sys.path), os.environ | ENVIRONMENT


def _answer_of(child: Child, kinds: type | tuple[type, ...], label: str, progress: Progress) -> Any:
    """Return a child's answer. If that is not of these kinds, close the child and return None."""
    answer = None
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            answer = child.answer(label, progress)
    finally:
        if not isinstance(answer, kinds):
            child.close()
    return answer if isinstance(answer, kinds) else None


_servers: list[Server] = []
_lock = threading.Lock()


def warm_server(env: Mapping[str, str] | None = None) -> Server:
    """Return a running server, and start one if needed.

    torch reads its variables once, on import, so other values need another server.
    """
    settings = {
        name: value
        for name, value in {**os.environ, **(env or {})}.items()
        if name.startswith(("TORCH", "PYTORCH")) and not _READ_LATER.fullmatch(name)
    }
    with _lock:
        for server in _servers:
            if server.settings == settings and server.process.poll() is None:
                return server
        _servers.append(Server(settings))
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
