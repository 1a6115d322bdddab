"""``--watch``: running a command again for the workloads whose files have changed.

A file is known by how it was when it was read, so an edit during a run is seen after it. The
watcher only says when to look.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from meshtrace.api.settings import Settings, resolve, settings_file
from meshtrace.api.targets import Target, find_targets
from meshtrace.errors import MeshtraceError
from meshtrace.reports.results import Result, Traced, Watching
from meshtrace.tracing.processes.loaders import read_log
from meshtrace.tracing.processes.protocol import Access, Stamps, has_changed, stamp_of
from meshtrace.workloads.jobs import Job

Command = Callable[[str | Job, Settings], Iterator[Result]]
#: An editor may save in several writes. A network drive may send no event at all.
_QUIET_MS, _LOOK_MS = 30, 1000


def watch(
    arguments: Sequence[str | Job], command: Command, settings: Settings, *, updates: bool
) -> Iterator[Result]:
    """Run a command, and run it again for each target whose files change.

    It never ends by itself, except for a target that is wrong from the start.

    ``updates`` says that the command writes goldens, so that their changes are its own.
    """
    find_targets(arguments)
    watch = _Watch(arguments, command, settings)
    while True:
        yield from watch.run_what_changed()
        if updates:
            watch.accept_goldens()
        yield Watching(len(watch.files()))
        watch.wait()


def _stamps(paths: Iterable[Path | str]) -> Stamps:
    return {os.path.abspath(path): stamp_of(str(path)) for path in paths}


class _Watch:
    def __init__(
        self, arguments: Sequence[str | Job], command: Command, settings: Settings
    ) -> None:
        self._arguments, self._command, self._settings = arguments, command, settings
        #: For each target, and each job in one, the files that it has read.
        self._read: dict[Target, Stamps] = {}
        self._listed: list[Target] = []
        self._settings_file, self._goldens = _stamps(()), _stamps(())
        self._has_settings = False

    def files(self) -> set[str]:
        known = (file for stamps in self._read.values() for file, stamp in stamps.items() if stamp)
        return set(filter(os.path.isfile, known))

    def _targets(self) -> list[Target]:
        """Return the targets as they are now.

        While a file is away, as when an editor replaces it, the targets stay what they were.
        """
        try:
            return find_targets(self._arguments)
        except MeshtraceError:
            return self._listed

    def _shared_files(self) -> tuple[Stamps, Stamps]:
        goldens = self._settings.golden_dir.rglob("*.golden")
        return _stamps(filter(None, [settings_file(Path.cwd())])), _stamps(goldens)

    def run_what_changed(self) -> Iterator[Result]:
        shared = self._shared_files()
        if shared != (self._settings_file, self._goldens) or not self._has_settings:
            self._settings_file, self._goldens = shared
            self._read, self._listed, self._has_settings = {}, [], False
            try:
                self._settings = resolve(self._settings.given)
            except MeshtraceError as error:
                yield error
                return
            self._has_settings, self._goldens = True, self._shared_files()[1]
        self._listed = self._targets()
        paths = {target.path for target in self._listed}
        self._read = {each: stamps for each, stamps in self._read.items() if each.path in paths}
        for target in dict.fromkeys((*self._listed, *self._read)):
            is_due = (
                has_changed(self._read[target]) if target in self._read else target in self._listed
            )
            if is_due:
                yield from self._run(target)

    def accept_goldens(self) -> None:
        self._goldens = self._shared_files()[1]

    def _run(self, target: Target) -> Iterator[Result]:
        own = _stamps([target.path] * (target.job is None))
        accesses: dict[str, list[Any]] = {}
        before = read_log.set(accesses)
        try:
            name = f"{target.path}::{target.name}" if target.name else str(target.path)
            results = list(self._command(target.job or name, self._settings))
        except MeshtraceError as error:
            results = [error]
        finally:
            read_log.reset(before)
        by_label = {label: inputs for label, each in accesses.items() if (inputs := _inputs(each))}
        own |= by_label.pop(str(target.path), {})
        if target.name is None:
            jobs = {Target(target.path, label): stamps for label, stamps in by_label.items()}
            others = self._read.items()
            self._read = {
                t: s for t, s in others if t.path != target.path or t in self._listed
            } | jobs
        else:
            own |= {file: stamp for stamps in by_label.values() for file, stamp in stamps.items()}
        if any(map(_could_not_run, results)):
            # The cure may be a file that is not yet there, and that was only asked about.
            own |= _stamps([target.path.parent])
        self._read[target] = own
        yield from results

    def wait(self) -> None:
        import watchfiles

        roots = [each for each in self._arguments if isinstance(each, str)]
        folders = {*map(os.path.dirname, self.files()), *filter(os.path.isdir, roots), os.getcwd()}
        events = watchfiles.watch(
            *filter(os.path.isdir, folders),
            watch_filter=None,
            step=_QUIET_MS,
            rust_timeout=_LOOK_MS,
            yield_on_timeout=True,
            recursive=False,
            ignore_permission_denied=True,
        )
        with closing(events):
            while not self._is_due():
                next(events)

    def _is_due(self) -> bool:
        return (
            any(map(has_changed, self._read.values()))
            or self._shared_files() != (self._settings_file, self._goldens)
            or (bool(self._listed) and self._targets() != self._listed)
        )


def _could_not_run(result: Result) -> bool:
    if isinstance(result, Traced):
        return any(each.code == "rank-failed" for each in result.trace.errors)
    return isinstance(result, MeshtraceError)


def _inputs(accesses: Iterable[tuple[str, Access, list[int] | None]]) -> Stamps:
    """Return the files that were read before any write, and the folders that were listed."""
    inputs: Stamps = {}
    written: set[str] = set()
    for path, access, stamp in accesses:
        if access == "write":
            written.add(path)
        elif access == "list" or not (path in written or os.path.isdir(path)):
            inputs.setdefault(path, None if stamp is None else tuple(stamp))
    return inputs
