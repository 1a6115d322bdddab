"""The fence as a process inside it holds it: putting it up, and moving to another view."""

import contextlib
import os
import posix
import re
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

from meshtrace._torch import patches
from meshtrace.machine.files.mappings import unshare_memory
from meshtrace.machine.files.memmaps import lazy_memmaps
from meshtrace.machine.files.refusals import Refused, report
from meshtrace.machine.files.views import View
from meshtrace.machine.programs.installing import variables_for
from meshtrace.tracing.fence.attempts import Attempts
from meshtrace.tracing.fence.kernel import filters, landlock
from meshtrace.tracing.fence.python.native import natives_redirected
from meshtrace.tracing.fence.python.redirects import Redirects, redirected
from meshtrace.tracing.fence.trials import Pretence
from meshtrace.tracing.fence.variables import LOGGERS_OFF, through_proxy

#: How libraries put EACCES, which is what Landlock gives them.
_DENIED = re.compile(r"Permission denied|readonly database|unable to open database")


@cache
def fence_support() -> tuple[str | None, bool]:
    """Return why there can be no gatekeeper's fence, if so, and whether there is Landlock."""
    if sys.platform != "linux":
        return "it needs Linux", False
    return filters.missing_support(), landlock.is_available()


class Fence:
    """It stands for as long as the process lives, and its forks inherit it."""

    def __init__(self, view: View, gatekeeper: socket.socket) -> None:
        self._patches, self._pretence = ExitStack(), Pretence()
        self._variables_before: dict[str, str | None] = {}
        self._has_landlock = fence_support()[1]
        with socket.create_server(("127.0.0.1", 0), backlog=128) as proxy, gatekeeper:
            self._proxy_port = proxy.getsockname()[1]
            gap = _register(view, proxy, gatekeeper)
        self._redirects = None if gap is None else Redirects(view)
        if self._has_landlock:
            landlock.confine(view.root, ["/proc", os.path.realpath("/dev/stderr")])
        self._attempts = Attempts(
            view, is_the_only_guard=gap is not None, proxy_port=self._proxy_port
        )
        self._patches.enter_context(self._attempts.watched())
        self._patches.enter_context(lazy_memmaps())
        if self._redirects is None:
            self._patches.enter_context(patches.RESTARTED_CALLS.applied(_restarting_calls))
        else:
            _warn_once(view.root, gap, self._has_landlock)
            self._patches.enter_context(redirected(self._redirects))
            self._patches.enter_context(natives_redirected(self._redirects))
        self.enter(view)

    @property
    def view(self) -> View:
        return self._attempts.view

    def enter(self, view: View) -> None:
        """From now on, see and change files as this view does, here and in new children."""
        self._attempts.view = view
        if self._redirects is None:
            resource.setrlimit(filters.VIEW_LIMIT, (view.number, resource.RLIM_INFINITY))
        else:
            self._redirects.enter(view)
        if not view.is_trial:
            self._set_variables(view)

    def _set_variables(self, view: View) -> None:
        os.environ.update(LOGGERS_OFF | variables_for(view.root, os.getenv("PATH", os.defpath)))
        for name, value in self._variables_before.items() if view.network else ():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if not view.network:
            proxied = through_proxy(self._proxy_port, view.hub)
            self._variables_before = {n: os.getenv(n) for n in proxied} | self._variables_before
            os.environ.update(proxied)
        if self._redirects is not None:  # Native code must find its temporary files by itself.
            os.environ["TMPDIR"] = tempfile.tempdir = view.folder
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{view.folder}/inductor"

    def become_trial(self, changes_until: int) -> None:
        """Cut this fork off, with the files as they were when the log of changes had this size."""
        self._ranks_view = self.view
        unshare_memory()
        self.enter(self.view.for_trial(changes_until))
        if self._redirects is None:
            filters.forbid_processes()
        if self._has_landlock:  # The rank and its peers are then outside, and get no signal.
            landlock.confine(self.view.root)
        self._patches.enter_context(self._pretence.installed())

    def pretended_lines(self) -> dict[str | None, bool]:
        """Return the lines at which a trial has pretended, and whether the rank ran each too."""
        of_the_rank = {line for _, line in self._ranks_view.lines().read()}
        return {line: line in of_the_rank for line in self._pretence.lines}

    def note_failure(self, message: str) -> None:
        """Report a failure that looks like Landlock's refusal.

        Without a gatekeeper, only a library's own error shows that Landlock has refused it.
        """
        if self._redirects is not None and self._has_landlock and _DENIED.search(message):
            report(self.view, Refused("library", "write a file from native code"), None)


def _register(view: View, proxy: socket.socket, gatekeeper: socket.socket) -> str | None:
    """Put this process under the gatekeeper. If that cannot be done, return why not."""

    def send(*descriptors: int) -> None:
        socket.send_fds(gatekeeper, [b"%d" % view.number], descriptors)

    gap, _ = fence_support()
    if gap is None:
        # A thread that is older than the filter can send the listener without being stopped.
        with ThreadPoolExecutor(1) as sender:
            sender.submit(int).result()
            try:
                listener = filters.stop_calls()
            except OSError as error:
                gap = f"seccomp's notifications are not available: {error.strerror}"
            else:
                sender.submit(send, proxy.fileno(), listener).result()
                os.close(listener)
                return None
    send(proxy.fileno())
    return gap


def _warn_once(root: str, gap: str | None, has_landlock: bool) -> None:
    with contextlib.suppress(FileExistsError):
        posix.mkdir(f"{root}/warned")
        others = "is refused" if has_landlock else "would change your files"
        print(
            f"meshtrace: warning: this system has no fence in the kernel ({gap}), so Python "
            "refuses subprocesses and connections. Writes by Python, torch and a few libraries go "
            f"to a scratch folder. A write by other native code {others}.",
            file=sys.stderr,
        )


def _restarting_calls(original: Callable[[int, object], object]) -> object:
    def set_handler(signalnum: int, handler: object) -> object:
        before = original(signalnum, handler)
        if signalnum == signal.SIGCHLD:
            signal.siginterrupt(signalnum, False)
        return before

    return set_handler
