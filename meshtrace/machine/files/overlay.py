"""A table of the paths that a view has changed, laid over the real file system.

Each changed path names the real file that now stands for it, its *backing*: a new file in the
scratch folder, or one of the user's that was renamed. All below a folder shows through, unless the
table says more. The table is built from the view's logs, so any process can have one.
"""

import errno
import itertools
import os
import posix  # The functions of `os` may be patched to go through an overlay.
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from meshtrace.machine.files.caches import is_cached
from meshtrace.machine.files.polling import Polling
from meshtrace.machine.files.views import FileChange, View

_MAX_LINKS = 40
#: A link of Linux's that leads to an open file, whatever has become of that file's name.
DESCRIPTOR_LINK = re.compile(r"/proc/\d+(/task/\d+)?/(fd/\d+|cwd|root|exe)|/dev/fd/\d+")


class Place(NamedTuple):
    #: As the job sees it: absolute, and with no link in it.
    path: str
    #: The real file, which need not exist. None if the job has deleted it, or a folder above it.
    backing: str | None
    #: Whether the path that was asked for leads there without the table.
    is_direct: bool = True

    @property
    def mode(self) -> int | None:
        try:
            return None if self.backing is None else posix.lstat(self.backing).st_mode
        except OSError:
            return None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode or 0)

    def existing(self) -> str:
        """Return the backing, or raise what the kernel would for a file that is not there."""
        if self.backing is None:
            raise failure(errno.ENOENT)
        posix.lstat(self.backing)
        return self.backing


_ROOT = Place("/", "/")


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Overlay:
    def __init__(self, view: View) -> None:
        self.view = view
        self._own_log, self._cache_log = view.changes(), view.cache_changes()
        self._polling = Polling(view)
        self._table: dict[str, FileChange] = {}
        self._children: dict[str, set[str]] = defaultdict(set)
        self._path_of_backing: dict[str, str] = {}
        #: Folders that have been looked up, and all the paths on the way to them.
        self._folders: dict[str, Place] = {}
        self._passed: set[str] = set()
        self._inherited = tuple(f"{folder}/" for folder in view.inherited)
        #: What lies below these changes without the table, or depends on who asks.
        self._unsteady = ("/proc/", f"{view.root}/")

    def catch_up(self) -> None:
        """Take in what has been added to the logs. Of two changes to one path the later holds."""
        for entry in (*self._own_log.read(), *self._cache_log.read()):
            change = FileChange(*entry)
            if change.time < self._table.get(change.path, change).time:
                continue
            self._table[change.path] = change
            folder, name = os.path.split(change.path)
            self._children[folder].add(name)
            if change.backing is not None:
                self._path_of_backing[change.backing] = change.path
            if change.path in self._passed:
                self._folders.clear()
                self._passed.clear()

    def record(self, changes: Iterable[tuple[str, str | None]]) -> None:
        """Give each path a new backing, or delete it. A later pair overrides an earlier one."""
        times = itertools.count(time.monotonic_ns())
        stamped = [FileChange(path, backing, next(times)) for path, backing in changes]
        self._own_log.append(each for each in stamped if not self.is_shared(each.path))
        self._cache_log.append(each for each in stamped if self.is_shared(each.path))
        self.catch_up()

    def is_shared(self, path: str) -> bool:
        """Whether all views of the run see a change to this path at once."""
        return not self.view.is_trial and is_cached(path, self.view.caches)

    def is_scratch(self, place: Place) -> bool:
        """Whether the path itself is in the scratch folder, where the view changes real files."""
        path = f"{place.path}/"
        is_inside = path.startswith(f"{self.view.root}/") and not path.startswith(self._inherited)
        return is_inside and place.path == place.backing

    def changed_at(self, path: str) -> int:
        return self._table[path].time if path in self._table else 0

    def find(self, path: str, *, follow: bool = True, pid: int | str = "self") -> Place:
        """Resolve an absolute path through the table, as the process ``pid`` would."""
        place = self._find(path, follow, pid)
        if awaited := self._polling.awaited_changes(place.path):
            self._own_log.append(each for each in awaited if each.time > self.changed_at(each.path))
            self.catch_up()
            return self._find(path, follow, pid)
        return place

    def _find(self, path: str, follow: bool, pid: int | str) -> Place:
        start, _, name = path.rpartition("/")
        if (folder := self._folders.get(start)) is None:
            passed: list[str] = []
            folder = self._walk(_ROOT, f"{start}/", True, pid, passed)
            if not any(f"{each}/".startswith(self._unsteady) for each in passed):
                self._folders[start] = folder
                self._passed.update(passed)
        return self._walk(folder, name, follow, pid, [])

    def _walk(
        self, place: Place, path: str, follow: bool, pid: int | str, passed: list[str]
    ) -> Place:
        names, links = path.split("/")[::-1], 0
        while names:
            if (name := names.pop()) in ("", "."):
                continue
            if name == "..":
                parent = self._walk(_ROOT, os.path.dirname(place.path), True, pid, passed)
                place = parent._replace(is_direct=place.is_direct and parent.is_direct)
                continue
            if place.path == "/proc" and name in ("self", "thread-self") and (names or follow):
                name = str(os.getpid() if pid == "self" else pid)
            child = self.child(place, name)
            passed.append(child.path)
            target = link_target(child) if names or follow else None
            if target is not None and DESCRIPTOR_LINK.fullmatch(child.path):
                shown = self.shown_as(target)
                child = child._replace(is_direct=child.is_direct and (shown == target or not names))
                target = shown if names and shown.startswith("/") else None
            if target is None:
                place = child
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise failure(errno.ELOOP)
            names += target.split("/")[::-1]
            place = (_ROOT if target.startswith("/") else place)._replace(is_direct=child.is_direct)
        return place

    def child(self, folder: Place, name: str) -> Place:
        path = f"{folder.path.rstrip('/')}/{name}"
        if folder.backing is None:
            return Place(path, None, False)
        change = self._table.get(path)
        if change and (change.backing or folder.is_folder):
            return Place(path, change.backing, False)
        return Place(path, f"{folder.backing.rstrip('/')}/{name}", folder.is_direct)

    def shown_as(self, backing: str) -> str:
        """Return the path under which the view shows a real file, such as an open folder."""
        start = backing
        while start and start not in self._path_of_backing:
            start = start.rpartition("/")[0]
        return self._path_of_backing.get(start, "") + backing[len(start) :]

    def has_changes_in(self, path: str) -> bool:
        return path in self._children

    def names_in(self, folder: Place) -> list[str]:
        changed = self._children.get(folder.path, set())
        kept = [name for name in posix.listdir(folder.existing()) if name not in changed]
        return kept + sorted(name for name in changed if self.child(folder, name).mode)

    def changes_below(self, folder: str) -> list[FileChange]:
        paths = [os.path.join(folder, name) for name in self._children.get(folder, ())]
        return [each for p in paths for each in (self._table[p], *self.changes_below(p))]


def link_target(place: Place) -> str | None:
    try:
        return None if place.backing is None else posix.readlink(place.backing)
    except OSError:
        return None
