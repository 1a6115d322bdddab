"""Noticing a rank that waits for a peer's file, which no collective will tell it about."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from meshtrace.machine.files.logs import Log
from meshtrace.machine.files.views import FileChange, View

#: A loop that polls looks at no more paths than this, even if it starts a program to sleep.
_MAX_PATHS = 128
#: It counts as polling after this long. One pause counts for a quarter of that at most.
_SECONDS, _LONGEST_PAUSE = 1.0, 0.25


@dataclass
class _Looks:
    last: float
    waited: float = 0.0


class Polling:
    def __init__(self, view: View) -> None:
        self._members, self._own_log = view.members(), view.changes().path
        #: Each peer's log, with the changes that have been read from it and not yet given.
        self._peers: list[tuple[Log, list[FileChange]]] = []
        self._recent: dict[str, _Looks] = {}

    def awaited_changes(self, path: str) -> list[FileChange]:
        """Note a look at a path. If that is a poll, return what the peers did up to changing it."""
        now, looks = time.monotonic(), self._recent.get(path)
        if looks is None:
            if len(self._recent) == _MAX_PATHS or path == self._own_log:
                self._recent.clear()
            if path != self._own_log:
                self._recent[path] = _Looks(now)
            return []
        looks.last, looks.waited = now, looks.waited + min(now - looks.last, _LONGEST_PAUSE)
        if looks.waited < _SECONDS:
            return []
        looks.waited -= _LONGEST_PAUSE
        return list(self._changes_up_to(path))

    def _changes_up_to(self, path: str) -> Iterator[FileChange]:
        """Each change is read once and given once, since importing looks like polling too."""
        self._peers += ((Log(each), []) for each in self._members.read() if each != self._own_log)
        for log, changes in self._peers:
            changes += itertools.starmap(FileChange, log.read())
            times = [c.time for c in changes if f"{c.path}/".startswith(f"{path}/")]
            last = max(times, default=0)
            yield from (change for change in changes if change.time <= last)
            changes[:] = (change for change in changes if change.time > last)
