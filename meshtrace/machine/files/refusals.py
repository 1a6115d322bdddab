"""What the fence has refused, whether that is why a rank failed, and how it is put into words."""

import errno
import os
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from meshtrace.machine.files.logs import Log
from meshtrace.machine.files.views import View

Reason = Literal["network", "no server", "upload", "device", "room", "tracer", "process", "library"]

LOOK_UP = "look up a host's name"

_ADVICE: dict[Reason, str] = {
    "network": "A trace opens no connection. If this one is needed and does no harm, pass "
    "--network, or set network=True on the job or program. Otherwise switch it off for the trace.",
    "no server": "Nothing listens there, and a trace reaches only the servers that the job starts "
    "itself. To reach another one, pass --network. Otherwise switch the call off for the trace.",
    "upload": "A trace only reads from the hub, since its weights are stand-ins. Switch the upload "
    "off, as with push_to_hub=False. To allow it, pass --network.",
    "device": "A trace writes to no device, named pipe or setting of the kernel. Switch that off "
    "for the trace.",
    "room": "That takes a copy of the file, and the scratch folder has no room for one. Open it "
    "read-only, or set TMPDIR to a folder on a larger disk.",
    "tracer": "For a launcher, and for a file that the job has made itself, that needs ptrace, "
    "which is forbidden here or is in use by a debugger. "
    "Run without the debugger, or allow ptrace.",
    "process": "This system cannot fence another process. Switch that call off for the trace, or "
    "trace on Linux 5.14 or later.",
    "library": "On this system only Python and a few libraries can write to the scratch folder. "
    "Switch that call off for the trace, or trace on Linux 5.14 or later.",
}


class Refused(PermissionError):
    """The error that the user's code gets. ``action`` completes "it tried to"."""

    def __init__(self, reason: Reason, action: str) -> None:
        code = errno.ECONNREFUSED if reason == "no server" else errno.EPERM
        super().__init__(code, f"meshtrace does not let a traced job {action}")
        self.reason, self.action = reason, action

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.reason, self.action)


class Refusal(NamedTuple):
    reason: Reason
    action: str
    #: The user's line, where that is known.
    source: str | None
    #: The command line of the subprocess that tried it, if one did.
    command: str | None
    #: The folder of its view, which is empty if the hub's proxy refused it.
    folder: str
    time: int

    def describe(self, source: str | None = None) -> str:
        """Return "tried to connect to ... at train.py:7". ``source`` is used if it has no line."""
        source = self.source or source
        through = f" with `{self.command}`" if self.command else ""
        return f"tried to {self.action}{through}" + (f" at {source}" if source else "")

    @property
    def may_be_torchs(self) -> bool:
        """torch's store and gloo look up their own host's name, and do without an answer."""
        return self.action == LOOK_UP and self.command is None

    @property
    def advice(self) -> str:
        return _ADVICE[self.reason]


def refusal_log(root: str, *, from_now: bool = False) -> Log:
    return Log(os.path.join(root, "refusals"), from_now=from_now)


def report(view: View, refused: Refused, source: str | None, command: str | None = None) -> None:
    """Tell the caller of a refusal. A trial's are left out, since no real run takes its path."""
    if not view.is_trial:
        facts = (refused.reason, refused.action, source, command, view.folder, time.monotonic_ns())
        refusal_log(view.root).append([Refusal(*facts)])


def cause_among(refusals: Iterable[Refusal], source: str | None, since: int) -> Refusal | None:
    """Return the refusal to blame for a failure at ``source``, among those from ``since`` on."""
    later = [each for each in refusals if each.time >= since]
    return max(later, key=lambda each: (each.source == source, each.time), default=None)
