"""The process above a server. It answers for the fence, and cleans up when the caller has gone.

It is an ancestor of every fenced process, since on many systems only those may read its memory.
The caller holds the other end of its stdin, so it learns of the caller's end however that comes.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from psutil import Process

    from meshtrace.machine.files.views import View
    from meshtrace.tracing.fence.kernel.answering import Answering

#: PR_SET_CHILD_SUBREAPER
_ADOPT_ORPHANS = 36
_ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def fork_server(root: str, only_for_the_server: int) -> socket.socket:
    """Fork, and become the gatekeeper of the scratch folder ``root``.

    This returns only in the child, with the socket on which fenced processes register.
    """
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)  # One of these must not orphan the server.
    if server := os.fork():
        theirs.close()
        os.close(only_for_the_server)
        _keep(root, server, ours)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
    ours.close()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return theirs


def _keep(root: str, server: int, registrations: socket.socket) -> NoReturn:
    import psutil

    def leave(*_: object) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
        try:
            _end_descendants(psutil.Process())
            remove_folder(root)
        finally:
            os._exit(0)

    try:
        for number in _ENDINGS:
            signal.signal(number, leave)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDINGS)
        _Gatekeeper(root, server, registrations).serve()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        leave()


class _Gatekeeper:
    def __init__(self, root: str, server: int, registrations: socket.socket) -> None:
        self._root, self._server, self._registrations = root, server, registrations
        self._poll, self._is_over = select.poll(), False
        self._actions: dict[int, Callable[[], object]] = {}
        self._answering: Answering | None = None
        #: What to close for each run that has registered, once that run is over.
        self._runs: dict[str, contextlib.ExitStack] = {}
        if sys.platform == "linux":
            from meshtrace.tracing.fence.kernel import answering, calls, filters

            calls.libc.prctl(_ADOPT_ORPHANS, 1)
            self._answering = None if filters.missing_support() else answering.Answering(root)
        os.umask(0)  # A file that is made for a process gets that process's mask.

    def serve(self) -> None:
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._watch(0, lambda: None)
        self._watch(wake, partial(self._reap, wake))
        self._watch(self._registrations.fileno(), self._register)
        os.write(waker, b"!")  # The server may have ended already.
        while not self._is_over and 0 in self._actions:
            for descriptor, events in self._poll.poll():
                if not events & select.POLLIN or descriptor == 0:
                    self._unwatch(descriptor)  # The other end is closed.
                    continue
                self._actions[descriptor]()
                if descriptor == self._registrations.fileno():
                    break  # The other events may be of descriptors that it has closed.

    def _watch(self, descriptor: int, action: Callable[[], object]) -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._actions[descriptor] = action

    def _unwatch(self, descriptor: int) -> None:
        if self._actions.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def _reap(self, wake: int) -> None:
        os.read(wake, 4096)
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._is_over |= pid == self._server

    def _register(self) -> None:
        """Take a process under the fence.

        A process sends its view's number, the socket for the hub's proxy, and its listener.
        """
        from meshtrace.machine.files.views import View

        number, descriptors, _, _ = socket.recv_fds(self._registrations, 64, 2)
        for run in [run for run in self._runs if not os.path.exists(run)]:
            self._runs.pop(run).close()
        view = View.load(self._root, int(number))
        stack = contextlib.ExitStack()
        for descriptor in descriptors:
            stack.callback(os.close, descriptor)
            stack.callback(self._unwatch, descriptor)
        if view is None:
            return stack.close()
        self._runs[view.run] = stack
        hub, *listeners = descriptors
        self._watch(hub, partial(self._start_proxy, hub, view))
        for listener in listeners:
            assert self._answering is not None
            self._answering.proxies.add(os.fstat(hub).st_ino)
            self._watch(listener, partial(self._answering.answer, listener, view))

    def _start_proxy(self, listener: int, view: "View") -> None:
        from meshtrace.tracing.fence.variables import hub_settings

        self._unwatch(listener)
        others = {key: os.environ[key] for key in os.environ.keys() - hub_settings(os.environ)}
        proxy = subprocess.Popen(
            [sys.executable, "-P", "-m", "meshtrace.tracing.fence.hub", str(listener), self._root],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener],
            env={**others, **view.hub, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._runs[view.run].callback(proxy.wait)
        self._runs[view.run].callback(proxy.kill)


def _end_descendants(gatekeeper: "Process") -> None:
    """End every process below this one.

    On Linux the gatekeeper adopts orphans, so this also ends a daemon that a script started.
    """
    while children := gatekeeper.children(recursive=True):
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def remove_folder(folder: str) -> None:
    """Delete a part of the scratch folder, even where a script has taken away the right to."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
