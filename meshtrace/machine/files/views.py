"""What a fenced process may do, and where its changes to files are kept.

ROOT/                    one for each server, deleted by its gatekeeper
  refusals               what the fence has refused
  programs/, launching/, cuda/   our own srun, nvidia-smi and the like
  RUN/                   one for each loader, deleted when that is closed
    NUMBER.view          a View
    NUMBER.changes       the FileChanges that the view shows
    NUMBER.lines         where it has started a process or opened a connection
    caches.changes       the changes to caches, which all views of the run show at once
    reads                  the files that the run has read, under --watch
    TEAM/                the files that the ranks of one team have written
"""

import dataclasses
import itertools
import os
import posix
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Self

from meshtrace.machine.files.logs import Log

_SECONDS_BETWEEN_SIGNS = 0.05
_NUMBER_BITS = 38
_runs = itertools.count(1)


class FileChange(NamedTuple):
    path: str
    #: The real file that now stands at this path, or None if it was deleted.
    backing: str | None
    time: int


@dataclass(frozen=True, kw_only=True)
class View:
    """The file system as one loader, rank or trial sees it. Its children share it."""

    #: It identifies the view, and its upper bits name the run.
    number: int
    root: str
    #: Takes the files that this view and its peers write.
    folder: str
    #: The folders of the views that it was copied from, whose files it must not change.
    inherited: Sequence[str] = ()
    #: The starts of the paths that are caches.
    caches: Sequence[str] = ()
    #: The variables that say how the Hugging Face hub is reached.
    hub: Mapping[str, str] = field(default_factory=dict)
    network: bool = False
    #: Whether it belongs to a fork that tries other values.
    is_trial: bool = False
    #: Whether it belongs to a launch command, whose Pythons and cluster tools are replaced.
    is_launching: bool = False

    @classmethod
    def for_new_run(
        cls,
        root: str,
        parent: "View | None",
        *,
        caches: Sequence[str],
        hub: Mapping[str, str],
        network: bool,
        is_launching: bool = False,
    ) -> Self:
        """Create a run's folder, and the view of its loader. It starts with ``parent``'s files."""
        run = next(_runs)
        posix.mkdir(f"{root}/{run}")
        view = cls(
            number=run << _NUMBER_BITS,
            root=root,
            folder=f"{root}/{run}/loader",
            inherited=(parent.folder,) if parent else (),
            caches=caches,
            hub=hub,
            network=network,
            is_launching=is_launching,
        )
        posix.mkdir(view.folder)
        logs = (parent.changes(), parent.cache_changes()) if parent else ()
        return view._saved(change for log in logs for change in log.read())

    @classmethod
    def load(cls, root: str, number: int) -> Self | None:
        entries = Log(f"{root}/{number >> _NUMBER_BITS}/{number}.view").read()
        return cls(**entries[0]) if entries else None

    def for_team(self, *, network: bool) -> Self:
        """Create a copy with a folder of its own, whose changes this view never shows."""
        return self._in_new_folder(network=network)._saved(self.changes().read())

    def for_trial(self, until: int) -> Self:
        """Create a copy of this view as it was when its log of changes had this size."""
        trial = self._in_new_folder(network=False, is_trial=True)
        trial.members().append(self.members().read())
        return trial._saved(self.changes().read(until))

    def for_member(self) -> Self:
        """Create a view for one rank of this team. It sees its peers' changes when told of them."""
        member = dataclasses.replace(self, number=self._new_number())
        self.members().append([member.changes().path])
        return member._saved(self.changes().read())

    def _in_new_folder(self, *, network: bool, is_trial: bool = False) -> Self:
        posix.mkdir(folder := f"{self.run}/{secrets.token_hex(5)}")
        return dataclasses.replace(
            self,
            number=self._new_number(),
            folder=folder,
            inherited=(*self.inherited, self.folder),
            network=network,
            is_trial=is_trial,
        )

    def _new_number(self) -> int:
        return self.number >> _NUMBER_BITS << _NUMBER_BITS | secrets.randbits(_NUMBER_BITS)

    def _saved(self, changes: Iterable[object]) -> Self:
        posix.close(posix.open(self.changes().path, os.O_CREAT))
        self.changes().append(changes)
        Log(f"{self.run}/{self.number}.view").append([dataclasses.asdict(self)])
        return self

    @property
    def run(self) -> str:
        return f"{self.root}/{self.number >> _NUMBER_BITS}"

    def changes(self, *, from_now: bool = False) -> Log:
        return Log(f"{self.run}/{self.number}.changes", from_now=from_now)

    def cache_changes(self) -> Log:
        return Log(f"{self.run}/caches.changes")

    def lines(self) -> Log:
        return Log(f"{self.run}/{self.number}.lines")

    def reads(self) -> Log:
        return Log(f"{self.run}/reads")

    def members(self) -> Log:
        """Return the paths of the logs of changes of the team's ranks."""
        return Log(f"{self.folder}/members")


class ChangeFeed:
    """A rank's changes to files on their way to its peers, and theirs on the way to it."""

    def __init__(self, view: View) -> None:
        self._log = view.changes(from_now=True)
        self._received: set[FileChange] = set()
        self._last_sign = 0.0

    def take_changes(self) -> list[FileChange]:
        if (now := monotonic()) > self._last_sign + _SECONDS_BETWEEN_SIGNS:
            os.stat(self._log.path)  # By this the overlay knows that the rank is not polling.
            self._last_sign = now
        entries = self._log.read()
        return [c for c in itertools.starmap(FileChange, entries) if c not in self._received]

    def apply(self, changes: Sequence[FileChange]) -> None:
        self._received.update(changes)
        self._log.append(changes)
