"""The loop of a process that forks on request: the server, and each loader.

A request carries three descriptors:

- the channel, on which the child and the caller exchange messages;
- the status socket, which gets the child's stack dumps and then ``exit N``. A byte from the
  caller asks for a stack dump, and the caller's hanging up kills the child;
- the caller's stderr, which becomes the child's stdout and stderr.

A request without any asks the process to prepare for the forks to come.
"""

import contextlib
import faulthandler
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn


class Forker:
    def __init__(
        self,
        control: socket.socket,
        child: Callable[[Connection], None],
        *,
        own_groups: bool,
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        """Each fork runs ``child`` on its channel.

        With ``own_groups``, a fork leads a process group, which is killed along with it.
        """
        self.child, self.prepare = child, prepare
        self.control = control
        self.own_groups = own_groups
        self.children: dict[int, socket.socket] = {}
        self.selector = selectors.PollSelector()
        self.wake, self.waker = socket.socketpair()

    def serve(self) -> None:
        """Return when the caller has hung up and all children are gone."""
        self.waker.setblocking(False)
        signal.set_wakeup_fd(self.waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for source in (self.control, self.wake):
            self.selector.register(source, selectors.EVENT_READ)
        try:
            while self._handle_events():
                self._reap()
        finally:
            for pid in self.children:
                self._kill(pid)
            for pid in self.children:
                os.waitpid(pid, 0)

    def _handle_events(self) -> bool:
        for key, _ in self.selector.select():
            if key.fileobj is self.wake:
                self.wake.recv(4096)
            elif key.fileobj is self.control:
                try:
                    request, descriptors, _, _ = socket.recv_fds(self.control, 1, 3)
                except ConnectionError:
                    return False
                if not request:
                    return False
                if descriptors:
                    self._fork(*descriptors)
                else:
                    self.prepare()
            else:
                self._obey(key.data)
        return True

    def _obey(self, pid: int) -> None:
        with contextlib.suppress(ConnectionError):
            if self.children[pid].recv(1) == b"?":
                os.kill(pid, signal.SIGUSR1)
                return
        self.selector.unregister(self.children[pid])
        self._kill(pid)

    def _kill(self, pid: int) -> None:
        for kill in (os.killpg, os.kill) if self.own_groups else (os.kill,):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        for pid in list(self.children):
            done, code = os.waitpid(pid, os.WNOHANG)
            if not done:
                continue
            if self.own_groups:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
            with self.children.pop(pid) as status:
                with contextlib.suppress(KeyError):
                    self.selector.unregister(status)
                with contextlib.suppress(OSError):
                    status.sendall(f"\nexit {os.waitstatus_to_exitcode(code)}\n".encode())
                    status.shutdown(socket.SHUT_RDWR)

    def _fork(self, channel: int, status: int, stderr: int) -> None:
        _flush()
        pid = os.fork()
        if pid == 0:
            self._be_child(channel, status, stderr)
        os.close(channel)
        os.close(stderr)
        self.children[pid] = socket.socket(fileno=status)
        self.selector.register(self.children[pid], selectors.EVENT_READ, pid)

    def _be_child(self, channel: int, status: int, stderr: int) -> NoReturn:
        code = 1
        try:
            if self.own_groups:
                os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self.control, self.wake, self.waker, *self.children.values()):
                inherited.close()
            os.dup2(stderr, 1)
            os.dup2(stderr, 2)
            os.close(stderr)
            for descriptor in (channel, status):
                os.set_inheritable(descriptor, False)
            faulthandler.enable(status, all_threads=False)
            faulthandler.register(signal.SIGUSR1, status, all_threads=False)
            self.child(Connection(channel))
            code = 0
        except (EOFError, ConnectionError):
            pass  # The caller has gone, so there is nobody to tell.
        except BaseException:
            traceback.print_exc()
        finally:
            _flush()
            os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
