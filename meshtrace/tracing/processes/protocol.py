"""The messages between the caller and its forks.

A loader is sent one ``LoaderRequest``, and answers with ``Done`` or a MeshtraceError. A rank is
sent a ``RankRequest``, reports ``Activity`` and ``JournalLine``s, and ends with ``Done`` or a
``Failure``.
"""

import os
import posix
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from meshtrace.machine.files.logs import PAST_THE_OVERLAY
from meshtrace.machine.files.views import View
from meshtrace.tracing.plans import Lazy, RankSpec, lazy

#: Files, as they were when they were read.
Stamps = dict[str, tuple[int, ...] | None]
#: The server's program. Its arguments are a descriptor, the scratch folder and the import path.
BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; control = int(sys.argv[1]); "
    "from meshtrace.tracing.fence.gatekeeper import fork_server; "
    "gatekeeper = fork_server(sys.argv[2], control); "
    f"from {__package__}.server import main; main(control, gatekeeper)"
)


@dataclass(frozen=True, slots=True)
class LoaderRequest:
    """How to become like the caller, and what to load then."""

    cwd: str
    path: list[str]
    environment: dict[str, str]
    #: What it returns is the loader's answer.
    load: Lazy
    #: None leaves it outside the fence.
    view: View | None
    #: Whether to note which files the workload reads.
    logs_reads: bool


@dataclass(frozen=True, slots=True)
class RankRequest:
    spec: RankSpec
    view: View | None


@dataclass(frozen=True, slots=True)
class WarmRequest:
    """Become like the caller and run these imports. Then fork loaders, as the server does.

    The answer is the variables that the imports have set. A loader that finds one of their
    files changed answers ``Stale``.
    """

    cwd: str
    path: list[str]
    environment: dict[str, str]
    imports: str
    around: Lazy | None
    view: View


class Stale:
    pass


#: What a workload has done with a file or a folder.
Access = Literal["read", "write", "list"]


def stamp_of(path: str) -> tuple[int, ...] | None:
    """Return a value that changes whenever the real file does.

    It starts with the mtime and the ctime, in ns.
    """
    try:
        found = posix.stat(os.path.abspath(path), dir_fd=PAST_THE_OVERLAY)
    except (OSError, ValueError):
        return None
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino


def has_changed(stamps: Stamps) -> bool:
    return any(stamp_of(file) != stamp for file, stamp in stamps.items())


@dataclass(frozen=True, slots=True)
class Activity:
    text: str
    #: Whether the rank is about to block in our own code until its peers come.
    waits_for_peers: bool = False
    since: int = field(default_factory=time.monotonic_ns)


@dataclass(frozen=True, slots=True)
class JournalLine:
    line: bytes


@dataclass(frozen=True, slots=True)
class SoFar:
    """A job's result without the observers' reports, which take a while."""

    result: Any


@dataclass(frozen=True, slots=True)
class Paused:
    """A rank waits for the caller: with the result of its traced steps, or else with a reason."""

    result: Any = None
    reason: Any = None


@dataclass(frozen=True, slots=True)
class Done:
    result: Any


RANK = lazy("tracing.rank:Rank")
