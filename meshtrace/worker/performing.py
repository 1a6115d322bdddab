"""Where a task finds the function that performs it."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import singledispatch
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from meshtrace.worker.protocol import Activity, Done
from meshtrace.worker.tasks import Task

if TYPE_CHECKING:
    from meshtrace.fence.inside import Fence

T = TypeVar("T")


@dataclass(frozen=True)
class Reloading:
    """For user's code that reads its rank while it is imported, and so must run on each rank."""

    task: Task[Any]
    #: The modules of the user's that loading brought in, and the line that read the rank.
    modules: list[str]
    source: str


@dataclass
class Process:
    """What a task can use of the process that it runs in. A rank inherits its loader's."""

    #: The user's workloads and functions, by name.
    loaded: dict[str, object] = field(default_factory=dict)
    reloading: Reloading | None = None
    #: Where real ranks meet; None if the loader was started for fake ones.
    store_socket: socket.socket | None = None
    #: None for the user's own real runs, and for the doctor.
    fence: "Fence | None" = None
    send: Callable[[object], None] = lambda message: None
    #: Waits for the caller's next message.
    receive: Callable[[], Any] = lambda: None

    def finish(self, result: object) -> NoReturn:
        """End the task here, with no unwinding of the user's code. The caller ends the process."""
        self.send(Done(result))
        threading.Event().wait()
        raise AssertionError

    def say(self, activity: str, *, waits_for_peers: bool = False) -> None:
        """Tell the caller what this rank is doing now."""
        self.send(Activity(activity, waits_for_peers))

    def find(self, name: str, kind: type[T]) -> T:
        value = self.loaded[name]
        assert isinstance(value, kind)
        return value


@singledispatch
def perform(task: Task[Any], process: Process) -> object:
    """``processes.warm_up`` imports the modules that register with this."""
    raise NotImplementedError(f"nothing performs {type(task).__name__}")
