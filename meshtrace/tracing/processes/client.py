"""The caller's handle on a loader, from which it forks ranks."""

import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Generic, Self

from meshtrace.errors import MeshtraceError
from meshtrace.tracing.processes.children import Child, Progress
from meshtrace.tracing.processes.servers import ENVIRONMENT, warm_server
from meshtrace.worker.protocol import Done, LoaderRequest, WarmRequest
from meshtrace.worker.tasks import Result, Task

#: The file in which loaders note what their workloads read, while somebody watches those.
read_log: ContextVar[str | None] = ContextVar("read_log", default=None)


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Loader(Generic[Result]):
    """A process that has performed a task, whose value is ``result``, and can fork ranks."""

    def __init__(
        self,
        task: Task[Result],
        *,
        label: str,
        progress: Progress,
        for_real_ranks: bool,
        env: Mapping[str, str] | None = None,
        imports: str = "",
    ) -> None:
        """``env`` has a job's own variables, some of which torch must find when it is imported.

        The task starts with ``imports``, so a process that has made them can be kept for the next.
        """
        server = warm_server(env)
        like_us = (os.getcwd(), list(sys.path), os.environ | ENVIRONMENT)
        log = read_log.get()
        request = LoaderRequest(*like_us, for_real_ranks, task, (log, label) if log else None)
        self._ranks: list[Child] = []
        child = None
        try:
            wanted = WarmRequest(*like_us, imports)
            warm = server.load_warm(wanted, request, label, progress) if imports else None
            child = self._child = warm[0] if warm else server.fork(request)
            answer = warm[1] if warm else self._first_answer(label, progress)
            server.ready = True
            if isinstance(answer, MeshtraceError):
                raise answer
            assert isinstance(answer, Done)
            self.result: Result = answer.result
        except BaseException:
            if not server.ready:
                server.stop()
            if child is not None:
                child.close()
            raise

    def _first_answer(self, label: str, progress: Progress) -> object:
        try:
            return self._child.answer(label, progress)
        except (EOFError, ConnectionError):
            cause = self._child.cause_of_death()
            raise MeshtraceError(f"cannot load {label}: the process {cause}") from None

    def fork(self, task: Task[Any]) -> Child:
        self._ranks = [rank for rank in self._ranks if not rank.channel.closed]
        self._ranks.append(Child(self._child.socket, task))
        return self._ranks[-1]

    def end_ranks(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.close()

    def close(self) -> None:
        try:
            self.end_ranks()
        finally:
            self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
