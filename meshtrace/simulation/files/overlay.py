"""A table of the paths that a job has changed, laid over the real file system.

Each changed path names the real file that now stands for it: a new one in the scratch folder, or
one of the user's that was renamed. All below a folder shows through, unless the table says more.
"""

import errno
import itertools
import os
import shutil
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshtrace.simulation.linking.letters import FileChange

_MAX_LINKS = 40
#: These are taken before any patch, since the table works on the real files.
_lstat, _readlink, _listdir = os.lstat, os.readlink, os.listdir
_mkdir, _symlink, _open = os.mkdir, os.symlink, open


class Place(NamedTuple):
    #: As the job sees it: absolute, and with no link in it.
    path: str
    #: The real file, which need not exist. None if the job has deleted it, or a folder above it.
    backing: str | None

    @property
    def mode(self) -> int | None:
        try:
            return None if self.backing is None else _lstat(self.backing).st_mode
        except OSError:
            return None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode or 0)


def failure(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    def __init__(self, folder: str, open_folders: Iterable[str]) -> None:
        """Below ``open_folders`` the job reads and writes the real files."""
        self._folder = os.path.realpath(folder)
        self._open = tuple(os.path.realpath(each) + os.sep for each in (folder, *open_folders))
        self._table: dict[str, FileChange] = {}
        self._children: dict[str, set[str]] = defaultdict(set)
        self._unsent: list[FileChange] = []
        self._numbers = itertools.count()
        #: The start of the names of the files that may be changed in place.
        self._own = self._folder + os.sep
        self._lock = threading.RLock()
        #: The working folder, while that exists only in the table.
        self.cwd: str | None = None
        #: The path that the job last asked about.
        self.looked_at: object = None

    @property
    def is_untouched(self) -> bool:
        return not self._table

    def take_changes(self) -> Sequence[FileChange]:
        with self._lock:
            changes, self._unsent = self._unsent, []
        return changes

    def apply(self, changes: Iterable[FileChange]) -> None:
        """Of two changes to one path the later holds."""
        with self._lock:
            for change in changes:
                if change.time >= self._table.get(change.path, change).time:
                    self._table[change.path] = change
                    folder, name = os.path.split(change.path)
                    self._children[folder].add(name)

    def branch_off(self) -> None:
        """For a copy of the rank, whose writes the rank itself must not see."""
        self._own, self._lock = f"{self._folder}{os.sep}{os.getpid()}-", threading.RLock()

    def find(self, path: str, *, follow: bool = True) -> Place:
        """Like ``realpath``, through the table."""
        start = "" if os.path.isabs(path) else self.cwd or os.getcwd()
        parts, links = os.path.join(start, path).split(os.sep)[::-1], 0
        trail = [Place(os.sep, os.sep)]
        while parts:
            if (name := parts.pop()) in ("", os.curdir):
                continue
            if name == os.pardir:
                trail[1:] = trail[1:-1]
                continue
            place = self.child(trail[-1], name)
            if (parts or follow) and place.backing and stat.S_ISLNK(place.mode or 0):
                if (links := links + 1) > _MAX_LINKS:
                    raise failure(errno.ELOOP, path)
                target = _readlink(place.backing)
                parts += target.split(os.sep)[::-1]
                trail[1:] = [] if os.path.isabs(target) else trail[1:]
            else:
                trail.append(place)
        return trail[-1]

    def child(self, folder: Place, name: str) -> Place:
        path = os.path.join(folder.path, name)
        if folder.backing is not None and path in self._table:
            return Place(path, self._table[path].backing)
        return Place(path, folder.backing and os.path.join(folder.backing, name))

    def is_open(self, place: Place) -> bool:
        """Devices and pipes hold nothing that could be lost."""
        mode = place.mode
        is_special = mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))
        return bool(is_special) or self.is_in_open_folder(place)

    def is_in_open_folder(self, place: Place) -> bool:
        return place.path == place.backing and (place.path + os.sep).startswith(self._open)

    def is_own(self, place: Place) -> bool:
        return (place.backing or "").startswith(self._own)

    def names_in(self, folder: Place) -> list[str]:
        if folder.backing is None:
            raise failure(errno.ENOENT, folder.path)
        with self._lock:
            changed = set(self._children.get(folder.path, ()))
        kept = [name for name in _listdir(folder.backing) if name not in changed]
        return kept + sorted(name for name in changed if self.child(folder, name).mode)

    def for_writing(self, place: Place, *, keep: bool) -> str:
        """A real path at which to write this file. With ``keep``, it has what the file holds."""
        with self._lock:
            if place.is_folder:
                raise failure(errno.EISDIR, place.path)
            if self.is_own(place):
                return str(place.backing)
            backing = self._new_file(place)
            if keep and place.mode and place.backing:
                with _open(place.backing, "rb") as old, _open(backing, "wb") as new:
                    shutil.copyfileobj(old, new)
            self._set(place.path, backing)
            return backing

    def make_folder(self, place: Place) -> None:
        _mkdir(backing := self._new_file(place))
        self._set(place.path, backing)

    def make_link(self, place: Place, target: str) -> None:
        _symlink(target, backing := self._new_file(place))
        self._set(place.path, backing)

    def take_in(self, real: str, place: Place) -> None:
        """Move a file from an open folder to a place that is not."""
        shutil.move(real, backing := self._new_file(place))
        self._set(place.path, backing)

    def remove(self, place: Place) -> None:
        self._set(place.path, None)

    def give_name(self, old: Place, new: Place) -> None:
        """The old name stays, as after a hard link."""
        self._require_folder_of(new)
        with self._lock:
            for path in self._below(new.path):  # What stood here before must hide nothing.
                self._set(path, f"{old.backing}{path.removeprefix(new.path)}")
            for path in self._below(old.path):
                self._set(new.path + path.removeprefix(old.path), self._table[path].backing)
                self._set(path, None)
            self._set(new.path, old.backing)

    def _below(self, folder: str) -> list[str]:
        paths = [os.path.join(folder, name) for name in self._children.get(folder, ())]
        return [*paths, *(inner for path in paths for inner in self._below(path))]

    def _require_folder_of(self, place: Place) -> None:
        if not (folder := self.find(os.path.dirname(place.path))).is_folder:
            raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT, place.path)

    def _new_file(self, place: Place) -> str:
        """In a folder of its own, since some formats hold their file's name."""
        self._require_folder_of(place)
        _mkdir(folder := os.path.join(self._folder, f"{os.getpid()}-{next(self._numbers)}"))
        return os.path.join(folder, os.path.basename(place.path))

    def _set(self, path: str, backing: str | None) -> None:
        with self._lock:
            self._unsent.append(change := FileChange(path, backing, time.monotonic_ns()))
            self.apply([change])
