"""The lines at which Python code starts a process or opens a connection.

The gatekeeper sees only system calls, so each such line is logged for its messages. Where there is
no gatekeeper, and in a trial, the attempt is also refused here.
"""

import contextlib
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any, NoReturn

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import together
from meshtrace.machine.files.refusals import Reason, Refused, report
from meshtrace.machine.files.views import View

Function = Callable[..., Any]
#: A script that has done nothing for this long but wait and try a connection again is stopped.
_RETRY_SECONDS, _RETRIES, _BUSY_SHARE = 15.0, 4, 0.1
#: It gets so many times as long for a port that nothing listens on, since it may start a server.
_PATIENCE_FOR_A_SERVER = 4


class KeepsTrying(BaseException):
    """Raised in a loop that waits for a connection which will never be allowed."""


class Attempts:
    def __init__(self, view: View, *, is_the_only_guard: bool, proxy_port: int) -> None:
        self.view = view
        self._is_the_only_guard, self._proxy_port = is_the_only_guard, proxy_port
        #: For each line of the main thread: its refusals, and the clocks at the first of them.
        self._retries: dict[str | None, tuple[int, float, float]] = {}

    def watched(self) -> AbstractContextManager[None]:
        return together(
            patches.NEW_PROCESSES.applied(self._starting),
            patches.CONNECTIONS.applied_at("connect", partial(self._reaching, "connect to")),
            patches.CONNECTIONS.applied_at("connect_ex", partial(self._reaching, "connect to")),
            patches.CONNECTIONS.applied_at("sendto", partial(self._reaching, "send to")),
            patches.HOST_NAMES.applied(self._looking_up),
        )

    def _refuse(self, reason: Reason, action: str) -> NoReturn:
        report(self.view, refused := Refused(reason, action), frames.own_line())
        raise refused

    def _starting(self, original: Function) -> Function:
        @wraps(original)
        def start(*args: Any, **kwargs: Any) -> object:
            if self._is_the_only_guard and not frames.is_called_by_inductor():
                words = args[0] if isinstance(args[0], list | tuple) else args[:1]
                self._refuse("process", f"run `{' '.join(map(os.fsdecode, words))[:200]}`")
            self.view.lines().append([(None, frames.own_line())])
            return original(*args, **kwargs)

        return start

    def _reaching(self, verb: str, original: Function) -> Function:
        @wraps(original)
        def reach(own: socket.socket, *args: Any) -> object:
            with self._refusable():
                if self._is_the_only_guard and not self.view.network:
                    address = args[-1]
                    if not isinstance(address, tuple):
                        if not os.fsdecode(address).startswith(f"{self.view.root}/"):
                            self._refuse("network", f"{verb} {os.fsdecode(address)}")
                    elif address[1] != self._proxy_port or not _is_loopback(address[0]):
                        self._refuse("network", f"{verb} {address[0]}:{address[1]}")
                return original(own, *args)

        return reach

    def _looking_up(self, original: Function) -> Function:
        @wraps(original)
        def look_up(host: str | bytes | None, *args: object, **kwargs: object) -> object:
            with self._refusable():
                if host and not self.view.network and not _needs_no_server(os.fsdecode(host)):
                    self._refuse("network", f"connect to {os.fsdecode(host)}")
                return original(host, *args, **kwargs)

        return look_up

    @contextmanager
    def _refusable(self) -> Iterator[None]:
        source = frames.own_line()
        self.view.lines().append([(threading.get_native_id(), source)])
        try:
            yield
        except (PermissionError, ConnectionRefusedError) as error:
            is_main = threading.current_thread() is threading.main_thread()
            patience = 1 if isinstance(error, PermissionError) else _PATIENCE_FOR_A_SERVER
            if is_main and not self.view.network and self._is_retrying(source, patience):
                raise KeepsTrying("it kept trying") from error
            raise

    def _is_retrying(self, source: str | None, patience: int) -> bool:
        now, used, seconds = time.monotonic(), time.process_time(), _RETRY_SECONDS * patience
        count, start, used_before = self._retries.get(source, (0, now, used))
        if now - start >= seconds and used - used_before > _BUSY_SHARE * (now - start):
            count, start, used_before = 0, now, used
        self._retries[source] = (count + 1, start, used_before)
        return count >= _RETRIES and now - start >= seconds


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _needs_no_server(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return host in ("localhost", socket.gethostname())
