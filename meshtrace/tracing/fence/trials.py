"""Cutting a fork that tries other values off from all that the real rank could reach.

Such a fork takes branches that no healthy run takes, such as ``if diverged: alert()``. So that it
can be followed past those, a process that it starts seems to succeed, and so does a web request.
"""

import errno
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import together
from meshtrace.machine.files.overlay import failure

Function = Callable[..., Any]
#: No process has this id, and `subprocess` takes a child that it cannot wait for to have succeeded.
_NO_PROCESS = 1 << 30
_ANSWER = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}"


class Pretence:
    def __init__(self) -> None:
        #: The user's lines whose process or connection was only pretended.
        self.lines: set[str | None] = set()
        self._far_ends: list[socket.socket] = []

    def installed(self) -> AbstractContextManager[None]:
        address = (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))
        starts, names, others = patches.NEW_PROCESSES, patches.HOST_NAMES, patches.TRIAL_FORKS
        return together(
            starts.applied(lambda _: self._returning(_NO_PROCESS)),
            starts.applied_at("system", lambda _: self._returning(0)),
            starts.applied_at("execv", lambda _: self._refuse),
            starts.applied_at("execve", lambda _: self._refuse),
            others.applied_at("fork", lambda _: self._refuse),
            names.applied_at("getaddrinfo", lambda _: self._returning([address])),
            patches.CONNECTIONS.applied(lambda _: self._returning(0)),
            patches.CONNECTIONS.applied_at("connect", lambda _: lambda own, _: self._connect(own)),
            others.applied_at("setsockopt", lambda _: lambda *_: None),
            others.applied_at("wrap_socket", lambda _: lambda _, sock, *args, **kwargs: sock),
        )

    def _returning(self, value: object) -> Function:
        def pretend(*args: object, **kwargs: object) -> object:
            self.lines.add(frames.own_line())
            return value

        return pretend

    def _refuse(self, *_: object) -> None:
        self.lines.add(frames.own_line())
        raise failure(errno.EPERM)

    def _connect(self, own: socket.socket) -> None:
        """Put a socket in its place whose other end, in this process, has already answered."""
        if own.family == socket.AF_UNIX:
            self._refuse()
        self.lines.add(frames.own_line())
        near, far = socket.socketpair()
        far.sendall(_ANSWER)
        self._far_ends.append(far)
        with near:
            os.dup2(near.fileno(), own.fileno(), inheritable=False)
