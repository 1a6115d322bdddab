"""The caller's handle on a loader, from which it forks ranks."""

import os
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.machine.files.views import FileChange, View
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.fence.saved_programs import keep_saved_programs
from meshtrace.tracing.plans import Lazy, RankSpec
from meshtrace.tracing.processes.children import Child, Progress
from meshtrace.tracing.processes.leading_imports import Imports
from meshtrace.tracing.processes.protocol import Done, LoaderRequest, RankRequest
from meshtrace.tracing.processes.scratch import Scratch
from meshtrace.tracing.processes.servers import like_the_caller, warm_server

#: While somebody watches files: what the workloads have read, by the label of their loader.
read_log: ContextVar[dict[str, list[Any]] | None] = ContextVar("read_log", default=None)


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Loader:
    """A process that has called ``load``, whose value is ``result``, and that can fork ranks."""

    def __init__(
        self,
        load: Lazy,
        *,
        label: str,
        progress: Progress,
        env: Mapping[str, str] | None = None,
        imports: Imports | None = None,
        is_fenced: bool = True,
        network: bool = False,
        keeps_saved_programs: bool = False,
        is_launching: bool = False,
        files: Sequence[FileChange] = (),
    ) -> None:
        """``env`` has a job's own variables, some of which torch must find when it is imported.

        The user's code starts with ``imports``. A process that has run them is kept for next time.
        A loader that ``is_launching`` runs a launch command. The next takes on its ``files``.
        """
        server = warm_server(env)
        cwd, path, environment = like_the_caller()
        self.label, self._reads = label, read_log.get()
        #: The server's scratch folder, whose files are the same for every process.
        self.root = server.root
        self.scratch: Scratch | None = None
        self._ranks: list[Child] = []
        self._teams: list[View] = []
        self._keeps_saved_programs = keeps_saved_programs
        own = environment | dict(env or {})

        def request_in(parent: View | None, variables: dict[str, str]) -> LoaderRequest:
            if self.scratch is not None:
                self.scratch.close()
            if is_fenced:
                self.scratch = Scratch(
                    server.root, own, network=network, parent=parent, is_launching=is_launching
                )
                self.scratch.view.changes().append(files)
            view, logs_reads = self.scratch.view if self.scratch else None, self._reads is not None
            like_us = (cwd, path, environment | variables)
            return LoaderRequest(*like_us, load, view, logs_reads)

        child = None
        try:
            warm = None
            if imports and imports.source:
                warm = server.load_warm(imports, own, request_in, label, progress, network=network)
            child = self._child = warm[0] if warm else server.fork(request_in(None, {}))
            answer = warm[1] if warm else self._first_answer(label, progress)
            server.ready = True
            if isinstance(answer, MeshtraceError):
                raise answer
            assert isinstance(answer, Done)
            self.result: Any = answer.result
        except BaseException:
            if not server.ready:
                server.stop()
            if child is not None:
                child.close()
            self._close_scratch()
            raise

    def _first_answer(self, label: str, progress: Progress) -> object:
        try:
            return self._child.answer(label, progress)
        except (EOFError, ConnectionError):
            cause = self._child.cause_of_death()
            raise MeshtraceError(f"cannot load {label}: the process {cause}") from None

    def end_processes(self) -> None:
        """End the loader and all that it has started, and keep its files."""
        self._child.close()

    def changed_files(self, until: int | None) -> list[FileChange]:
        """Return what its code had changed when the log had this size. Caches are filled."""
        assert self.scratch is not None
        entries = self.scratch.view.changes().read(until)
        self.scratch.fill_caches()
        return [FileChange(*each) for each in entries]

    def error_for(self, failure: Failure) -> MeshtraceError:
        """Return the error for a launch command that has failed before it started its ranks."""
        assert self.scratch is not None
        failure = self.scratch.judged(failure, self.scratch.view, 0)
        if failure.kind == "refused":
            return UsageError(failure.cause)
        lines = (
            f"{self.label} has failed before it started its ranks: {failure.cause}",
            *failure.detail,
        )
        return failure.as_our_error(self.label, "its command") or UsageError("\n  ".join(lines))

    def new_team(self, *, network: bool) -> View | None:
        """Return a view for ranks that run together. No other ranks see what these write."""
        if self.scratch is None:
            return None
        self._teams.append(self.scratch.view.for_team(network=network))
        return self._teams[-1]

    def fork(self, spec: RankSpec, view: View | None) -> Child:
        self._ranks = [rank for rank in self._ranks if not rank.channel.closed]
        self._ranks.append(Child(self._child.socket, RankRequest(spec, view)))
        return self._ranks[-1]

    def close(self) -> None:
        try:
            for rank in self._ranks:
                rank.kill()
            for rank in self._ranks:
                rank.close()
            keep_saved_programs(self._teams if self._keeps_saved_programs else ())
        finally:
            self._child.close()
            self._close_scratch()

    def _close_scratch(self) -> None:
        scratch, self.scratch = self.scratch, None
        if scratch is not None:
            if self._reads is not None:
                self._reads.setdefault(self.label, []).extend(scratch.view.reads().read())
            scratch.print_notes(self.label)
            scratch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
