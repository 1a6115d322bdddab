"""The messages between the caller and its forks.

A loader is sent one ``LoaderRequest``, and answers with ``Done`` or a MeshtraceError. A rank is
sent one task, reports ``Activity`` and ``JournalLine``s, and ends with ``Done`` or a ``Failure``.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal

from meshtrace.worker.tasks import Task

#: A job's rank redirects the one in ``os``.
_stat = os.stat
#: Files, as they were when they were read.
Stamps = dict[str, tuple[int, ...] | None]
#: The server's program. Its arguments are a descriptor and the caller's import path.
BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {__package__}.processes.server import main; main(int(sys.argv[1]))"
)


@dataclass(frozen=True, slots=True)
class LoaderRequest:
    """How to become like the caller, and what to load then."""

    cwd: str
    path: list[str]
    environment: dict[str, str]
    for_real_ranks: bool
    task: Task[Any]
    #: A file in which to note what the workload reads, and the label to note it under.
    read_log: tuple[str, str] | None = None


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


class Stale:
    pass


#: What a workload has done with a file or a folder.
Access = Literal["read", "write", "list"]


def stamp_of(path: str) -> tuple[int, ...] | None:
    """It changes whenever the file does. It starts with its mtime and ctime, in nanoseconds."""
    try:
        found = _stat(path)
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


@dataclass(frozen=True, slots=True)
class JournalLine:
    line: bytes


@dataclass(frozen=True, slots=True)
class Done:
    result: Any
