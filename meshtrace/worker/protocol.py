"""The messages between the caller and its forks.

A loader is sent one ``LoaderRequest``, and answers with ``Done`` or a MeshtraceError. A rank is
sent one task, reports ``Activity`` and ``JournalLine``s, and ends with ``Done`` or a ``Failure``.
"""

from dataclasses import dataclass
from typing import Any

from meshtrace.worker.tasks import Task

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
