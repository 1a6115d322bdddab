"""The operations that change files, carried out on an overlay and with the kernel's errors.

Only files in the scratch folder are ever changed. A file of the user's is copied there first.
"""

import contextlib
import errno
import hashlib
import os
import posix  # The functions of `os` may be patched to go through an overlay.
import re
import secrets
import stat
from collections.abc import Callable

from meshtrace.machine.files.copying import LARGE_BYTES, copy_file
from meshtrace.machine.files.overlay import DESCRIPTOR_LINK, Overlay, Place, failure, link_target
from meshtrace.machine.files.refusals import Refused

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: Writing to these loses nothing, and reaches nobody but the user.
HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_OUTPUTS = ("/fd/1", "/fd/2")
_HARMLESS = re.compile(rf"/dev/({'|'.join(HARMLESS_DEVICES)}|fd)(/\d+)?|/proc/\d+/.*")


class Operations:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        view = overlay.view
        self._cache_folder = f"{view.run}/caches"
        folders = (view.folder,) if view.is_trial else (view.folder, self._cache_folder)
        self._own = tuple(f"{folder}/" for folder in folders)

    def _is_own(self, place: Place) -> bool:
        return (place.backing or "").startswith(self._own) or self.overlay.is_scratch(place)

    def for_opening(self, place: Place, flags: int) -> str:
        """Return the real file to open with these flags, which is a copy if it may be written."""
        if flags & WRITING and not place.path.endswith(_OUTPUTS):
            place = self._named(place)
            target = link_target(place) if DESCRIPTOR_LINK.fullmatch(place.path) else None
            is_users = target and not target.startswith((f"{self.overlay.view.root}/", "/proc/"))
            if is_users and stat.S_ISREG(Place(place.path, target).mode or 0):
                raise failure(errno.ENOENT)  # The job has deleted or replaced this file.
        mode = place.mode
        if mode is None and not flags & os.O_CREAT:
            return place.existing()
        if mode is not None and flags & os.O_CREAT and flags & os.O_EXCL:
            raise failure(errno.EEXIST)
        if mode is not None and flags & WRITING and stat.S_ISDIR(mode):
            raise failure(errno.EISDIR)
        if self.overlay.is_scratch(place) or _HARMLESS.fullmatch(place.path):
            return place.path
        if mode is not None and (not flags & WRITING or self._is_own(place) or stat.S_ISLNK(mode)):
            return place.existing()
        if mode and (not stat.S_ISREG(mode) or place.path.startswith(("/proc/", "/sys/"))):
            raise Refused("device", f"write to {place.path}")
        if flags & (os.O_TRUNC | os.O_EXCL):
            backing = self._new_backing(place)
            if mode is not None:
                posix.close(posix.open(backing, os.O_CREAT, stat.S_IMODE(mode)))
        else:
            backing = self._teams_copy(place)
        self.overlay.record([(place.path, backing)])
        return backing

    def give_backing(self, place: Place, backing: str) -> None:
        """Let a real path, at which the process is about to make a socket, stand for a place."""
        self._require_folder_of(place)
        self.overlay.record([(place.path, backing)])

    def _teams_copy(self, place: Place) -> str:
        """Return the team's copy of a file.

        Ranks that update or append to one file get one copy of it, as they would share it.
        """
        exists = place.mode is not None
        version = (place.path, exists and place.backing, self.overlay.changed_at(place.path))
        backing = self._new_backing(place, hashlib.sha256(ascii(version).encode()).hexdigest()[:24])
        if exists and not posix.access(backing, os.F_OK):
            try:
                copy_file(place.existing(), backing)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                raise Refused("room", f"open {place.path} for writing") from None
        return backing

    def make(self, place: Place, create: Callable[[str], object]) -> None:
        """Make a folder, link or other new entry. ``create`` makes it at the real path it gets."""
        if place.mode is not None:
            raise failure(errno.EEXIST)
        if self.overlay.is_scratch(place):
            create(place.path)
        else:
            create(backing := self._new_backing(place))
            self.overlay.record([(place.path, backing)])

    def link(self, old: Place, new: Place) -> None:
        if old.is_folder:
            raise failure(errno.EPERM)
        old = self._named(old)
        is_descriptor = bool(DESCRIPTOR_LINK.fullmatch(old.path))
        source = old.existing()
        if self._is_own(old) or (is_descriptor and (link_target(old) or "").startswith(self._own)):
            self.make(new, lambda path: posix.link(source, path, follow_symlinks=is_descriptor))
        elif new.mode is not None:
            raise failure(errno.EEXIST)
        elif is_descriptor or self.overlay.is_scratch(new):
            raise failure(errno.EXDEV)  # Writing through the new name would change the user's file.
        else:
            self._require_folder_of(new)
            self.overlay.record([(new.path, source)])

    def remove(self, place: Place, *, is_folder: bool) -> None:
        backing = place.existing()
        if self.overlay.is_scratch(place):
            return (posix.rmdir if is_folder else posix.unlink)(backing)
        if place.is_folder != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.overlay.names_in(place):
            raise failure(errno.ENOTEMPTY)
        self.overlay.record([(place.path, None)])

    def rename(self, old: Place, new: Place) -> None:
        self._require_folder_of(old)
        self._require_folder_of(new)
        overlay, backing = self.overlay, old.existing()
        if overlay.is_scratch(old) and overlay.is_scratch(new):
            return posix.rename(backing, new.path)
        if old.path == new.path:
            return
        if new.path.startswith(f"{old.path}/"):
            raise failure(errno.EINVAL)
        if old.path.startswith(f"{new.path}/"):
            raise failure(errno.ENOTEMPTY)
        if new.mode is not None and old.is_folder != new.is_folder:
            raise failure(errno.EISDIR if new.is_folder else errno.ENOTDIR)
        if new.is_folder and overlay.names_in(new):
            raise failure(errno.ENOTEMPTY)
        if overlay.is_scratch(new):
            raise failure(errno.EXDEV)
        if overlay.is_scratch(old):
            posix.rename(old.path, backing := self._new_backing(new))
        # What once stood below the new name must hide nothing of what comes there.
        changes: list[tuple[str, str | None]] = [
            (each.path, backing + each.path.removeprefix(new.path))
            for each in overlay.changes_below(new.path)
        ]
        for each in overlay.changes_below(old.path):
            moved = new.path + each.path.removeprefix(old.path)
            changes += [(moved, each.backing), (each.path, None)]
        changes.append((new.path, backing))
        if not overlay.is_scratch(old):
            changes.append((old.path, None))
        overlay.record(changes)

    def for_touching(self, place: Place) -> str | None:
        """Return the real file whose mode or times to set, or None to leave the change out.

        It is left out for the user's folders, links and large files, which it would take a copy of.
        """
        place = self._named(place)
        backing = place.existing()
        if DESCRIPTOR_LINK.fullmatch(place.path):
            return backing if (link_target(place) or "").startswith(self._own) else None
        if self._is_own(place):
            return backing
        found = posix.lstat(backing)
        is_copied = stat.S_ISREG(found.st_mode) and found.st_size < LARGE_BYTES
        return self.for_opening(place, os.O_RDWR) if is_copied else None

    def _named(self, place: Place) -> Place:
        """Return the place of the file that a descriptor's link leads to, if it still has one."""
        if DESCRIPTOR_LINK.fullmatch(place.path) and (target := link_target(place)):
            path = self.overlay.shown_as(target)
            if path.startswith("/") and (named := self.overlay.find(path, follow=False)).mode:
                return named if named.backing == target else place
        return place

    def _require_folder_of(self, place: Place) -> None:
        if not (folder := self.overlay.find(os.path.dirname(place.path))).is_folder:
            folder.existing()
            raise failure(errno.ENOTDIR)

    def _new_backing(self, place: Place, key: str | None = None) -> str:
        """Return a free path with the same name, since some formats hold their file's name."""
        self._require_folder_of(place)
        is_shared = self.overlay.is_shared(place.path)
        top = self._cache_folder if is_shared else self.overlay.view.folder
        folder = f"{top}/{key or secrets.token_hex(8)}"
        for each in (top, folder):
            with contextlib.suppress(FileExistsError):
                posix.mkdir(each, 0o700)
        return f"{folder}/{os.path.basename(place.path)}"
