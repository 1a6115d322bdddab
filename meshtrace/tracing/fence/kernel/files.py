"""The gatekeeper's answers to system calls on files.

A call that only reads, and whose path the overlay does not change, proceeds in the kernel. Any
other is carried out here, on the overlay.
"""

import ctypes
import errno
import itertools
import os
import platform
import stat
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from meshtrace.machine.files.operations import WRITING, Operations
from meshtrace.machine.files.overlay import Place, failure, link_target
from meshtrace.machine.files.refusals import Refused
from meshtrace.machine.programs.replacing import replacement
from meshtrace.tracing.fence.kernel.calls import ARCHITECTURES, Call, checked, libc, signed

#: The values of AT_FDCWD and the other AT_ flags.
_CWD, _NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW, EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
_NO_REPLACE = 1
_STAT_BYTES = ARCHITECTURES.get(platform.machine(), ARCHITECTURES["x86_64"]).stat_bytes
_ENTRY = struct.Struct("QqHB")
#: A descriptor of a folder that is at this position or above it is being listed by us.
_LISTED = 0x7000_0000
_listings: dict[int, deque[bytes]] = {}
_positions = itertools.count(_LISTED + 1)


class _Look(NamedTuple):
    """The positions of the arguments of a call that only looks at a path."""

    #: If it is 1, the first argument is the folder that the path starts from.
    path: int
    #: Whether a last link is followed, or the position of the flags that say so.
    follows: bool | int
    result: int | None = None
    #: The size of the result, if the next argument does not give it.
    size: int | None = None


class FileCall:
    """Each public method answers one system call, and takes that call's arguments."""

    def __init__(self, call: Call, operations: Operations) -> None:
        self._call, self._operations, self._overlay = call, operations, operations.overlay

    def _descriptor_link(self, descriptor: int) -> str:
        name = "cwd" if signed(descriptor) == _CWD else f"fd/{signed(descriptor)}"
        return f"/proc/{self._call.pid}/{name}"

    def _target_of(self, descriptor: int) -> str:
        try:
            return os.readlink(self._descriptor_link(descriptor))
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def _place(self, folder: int, address: int, flags: int = 0) -> Place:
        path = self._call.text(address) if address or not flags & EMPTY_PATH else ""
        if not path:
            if not flags & EMPTY_PATH:
                raise failure(errno.ENOENT)
            return Place(link := self._descriptor_link(folder), link)
        return self.place_of(path, folder, follow=not flags & _NO_FOLLOW)

    def place_of(self, path: str, folder: int = _CWD, *, follow: bool = True) -> Place:
        real = start = "" if path.startswith("/") else self._target_of(folder)
        if real and not (start := self._overlay.shown_as(real)).startswith("/"):
            raise failure(errno.ENOTDIR)
        whole = f"{start}/{path}" if start else path
        place = self._overlay.find(whole, follow=follow, pid=self._call.pid)
        return place if start == real else place._replace(is_direct=False)

    def _entry(self, folder: int, address: int) -> Place:
        """Return the place of a name that is to be made, removed or renamed."""
        if not (path := self._call.text(address)):
            raise failure(errno.ENOENT)
        return self.place_of(path.rstrip("/") or path, folder, follow=False)

    def _masked(self, mode: int) -> int:
        return mode & 0o7777 & ~int(self._call.fact("status", "Umask"), 8)

    def look(self, *arguments: int, how: _Look) -> None:
        flags = (
            _NO_FOLLOW * (not how.follows) if type(how.follows) is bool else arguments[how.follows]
        )
        place = self._place(arguments[0] if how.path else _CWD, arguments[how.path], flags)
        if place.is_direct:
            return self._call.proceed()
        ours: list[object] = list(map(ctypes.c_long, arguments))
        ours[how.path] = os.fsencode(place.existing())
        if how.result is None:
            return self._call.finish(checked(libc.syscall(self._call.number, *ours)))
        size = how.size or max(0, signed(arguments[how.result + 1]))
        ours[how.result] = result = ctypes.create_string_buffer(size)
        value = checked(libc.syscall(self._call.number, *ours))
        self._call.write(arguments[how.result], result.raw[: how.size or value])
        self._call.finish(value)

    def openat(self, folder: int, address: int, flags: int, mode: int, *_: int) -> None:
        call, flags, root = self._call, signed(flags), self._overlay.view.root
        if flags & os.O_PATH:
            flags &= os.O_PATH | os.O_CLOEXEC | os.O_DIRECTORY | os.O_NOFOLLOW
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        place = self._place(folder, address, _NO_FOLLOW if flags & os.O_NOFOLLOW or is_new else 0)
        if place.is_direct and (not flags & WRITING or self._overlay.is_scratch(place)):
            return call.proceed()
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            place.existing()
            return call.give(os.open(self._overlay.view.folder, flags, self._masked(mode)), flags)
        backing = self._operations.for_opening(place, flags)
        if backing == self._descriptor_link(1) or backing == self._descriptor_link(2):
            log = link_target(place) or ""
            if flags & WRITING and os.path.isfile(backing) and not log.startswith(root):
                # The caller's output goes to a file, which /dev/stderr must not empty.
                return call.give(os.open(backing, os.O_WRONLY | os.O_APPEND), flags)
        if place.is_direct and backing == place.path:
            return call.proceed()
        kind = stat.S_IFMT(Place(backing, backing).mode or stat.S_IFREG)
        if kind in (stat.S_IFREG, stat.S_IFDIR):
            # The kernel passes on no O_PATH descriptor, and an ordinary one does all that it does.
            mode = self._masked(mode) if flags & os.O_CREAT else 0
            return call.give(os.open(backing, flags & ~os.O_PATH, mode), flags)
        position = 0 if call.arguments[0] == address else 1
        self._repeat(f"open {place.path}", position, backing)  # Opening a pipe may block.

    def _repeat(self, action: str, position: int, backing: str) -> None:
        self._call.repeat(action, position, os.fsencode(backing) + b"\0")

    def use(self, *arguments: int, verb: str, position: int = 0) -> None:
        """Answer a call that only the process itself can make, such as chdir or execve."""
        if (place := self._place(_CWD, arguments[position])).is_direct:
            return self._call.proceed()
        self._repeat(f"{verb} {place.path}", position, place.existing())

    def execve(self, address: int, *others: int) -> None:
        if (view := self._overlay.view).is_launching:
            named = self.place_of(self._call.text(address) or ".", follow=False)
            ours = replacement(view, named.path, self._place(_CWD, address).existing())
            if ours is not None:
                return self._repeat(f"take over {named.path}", 0, ours)
        self.use(address, *others, verb="run")

    def getcwd(self, result: int, size: int, *_: int) -> None:
        if (shown := self._overlay.shown_as(real := self._target_of(_CWD))) == real:
            return self._call.proceed()
        if len(data := os.fsencode(shown) + b"\0") > size:
            raise failure(errno.ERANGE)
        self._call.write(result, data)
        self._call.finish(len(data))

    def getdents64(self, descriptor: int, result: int, size: int, *_: int) -> None:
        """Give the next entries of a folder.

        The descriptor's position says which listing it is in, and so what is left to give.
        """
        call, real, info = self._call, self._target_of(descriptor), f"fdinfo/{signed(descriptor)}"
        if not self._overlay.has_changes_in(path := self._overlay.shown_as(real)):
            return call.proceed()
        position = int(call.fact(info, "pos"))
        if position == _LISTED:
            return call.finish(0)
        if position and position not in _listings:
            return call.proceed()  # The kernel began this listing, before the folder changed.
        left = _listings.pop(position) if position else self._listing(Place(path, real))
        data = bytearray()
        while left and len(data) + len(left[0]) <= signed(size):
            data += left.popleft()
        if not data:
            raise failure(errno.EINVAL)
        if (position := next(_positions) if left else _LISTED) != _LISTED:
            _listings[position] = left
        os.lseek(moved := os.open(real, os.O_RDONLY | os.O_DIRECTORY), position, os.SEEK_SET)
        call.replace_descriptor(signed(descriptor), moved, int(call.fact(info, "flags"), 8))
        call.write(result, bytes(data))
        call.finish(len(data))

    def _listing(self, folder: Place) -> deque[bytes]:
        """Return a folder's entries as the kernel would write them.

        Each entry says that its type is unknown, so a reader that needs the type asks for it.
        """
        entries: deque[bytes] = deque()
        for name in map(os.fsencode, (".", "..", *self._overlay.names_in(folder))):
            size = (_ENTRY.size + len(name) + 8) & ~7
            entries.append((_ENTRY.pack(1, _LISTED, size, 0) + name).ljust(size, b"\0"))
        return entries

    def mkdirat(self, folder: int, address: int, mode: int, *_: int) -> None:
        self._make(folder, address, partial(os.mkdir, mode=self._masked(mode)))

    def mknodat(self, folder: int, address: int, mode: int, *_: int) -> None:
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise Refused("device", f"make the device {self._call.text(address)}")
        self._make(folder, address, partial(os.mknod, mode=stat.S_IFMT(mode) | self._masked(mode)))

    def symlinkat(self, target: int, folder: int, address: int, *_: int) -> None:
        self._make(folder, address, partial(os.symlink, self._call.text(target)))

    def _make(self, folder: int, address: int, create: Callable[[str], object]) -> None:
        self._operations.make(self._entry(folder, address), create)
        self._call.finish()

    def linkat(self, folder: int, old: int, to_folder: int, new: int, flags: int, *_: int) -> None:
        source = self._place(folder, old, flags | _NO_FOLLOW * (not flags & _FOLLOW))
        self._operations.link(source, self._entry(to_folder, new))
        self._call.finish()

    def unlinkat(self, folder: int, address: int, flags: int, *_: int) -> None:
        self._operations.remove(self._entry(folder, address), is_folder=flags & _REMOVE_FOLDER > 0)
        self._call.finish()

    def renameat2(
        self, folder: int, old: int, to_folder: int, new: int, flags: int, *_: int
    ) -> None:
        source, target = self._entry(folder, old), self._entry(to_folder, new)
        if signed(flags) not in (0, _NO_REPLACE):
            raise failure(errno.EINVAL)  # So does any file system that cannot exchange two files.
        if flags & _NO_REPLACE and source.existing() and target.mode is not None:
            raise failure(errno.EEXIST)
        self._operations.rename(source, target)
        self._call.finish()

    def truncate(self, address: int, size: int, *_: int) -> None:
        flags = os.O_WRONLY if size else os.O_WRONLY | os.O_TRUNC
        backing = self._operations.for_opening(self._place(_CWD, address), flags)
        if not os.path.realpath(backing).startswith(f"{self._overlay.view.root}/"):
            raise failure(errno.EINVAL)
        os.truncate(backing, ctypes.c_long(size).value)
        self._call.finish()

    def chmod(self, folder: int, address: int, mode: int, flags: int, *_: int) -> None:
        place = self._place(folder, address, flags)
        if stat.S_ISLNK(place.mode or 0) and flags & _NO_FOLLOW:
            raise failure(errno.ENOTSUP)
        backing = self._operations.for_touching(place)
        if backing and not _is_link(backing):
            os.chmod(backing, mode & 0o7777)
        self._call.finish()

    def utimensat(self, folder: int, address: int, times: int, flags: int, *_: int) -> None:
        given = self._call.read(times, 32) if times else None
        self._set_times(folder, address, given, flags)

    def utimes(self, folder: int, address: int, times: int, *_: int, layout: str = "4q") -> None:
        given = None
        if times:
            numbers = struct.unpack(layout, self._call.read(times, struct.calcsize(layout)))
            read, written = (numbers[0], 0), (numbers[1], 0)
            if len(numbers) == 4:
                read, written = (numbers[0], numbers[1] * 1000), (numbers[2], numbers[3] * 1000)
            given = struct.pack("4q", *read, *written)
        self._set_times(folder, address, given, 0)

    def _set_times(self, folder: int, address: int, times: bytes | None, flags: int) -> None:
        place = self._place(folder, address, flags if address else EMPTY_PATH)
        if backing := self._operations.for_touching(place):
            flags = _NO_FOLLOW * _is_link(backing)
            checked(libc.utimensat(_CWD, os.fsencode(backing), times, flags))
        self._call.finish()

    def ignore(self, folder: int, address: int, flags: int) -> None:
        """Leave out a change of owner, which nothing in a trace depends on."""
        self._place(folder, address, flags).existing()
        self._call.finish()

    def read_attribute(self, address: int, *_: int, flags: int = 0) -> None:
        """Files in the scratch folder have no extended attributes."""
        if (place := self._place(_CWD, address, flags)).is_direct:
            return self._call.proceed()
        place.existing()
        raise failure(errno.ENOTSUP)

    def write_attribute(self, _: int, name: int, *__: int) -> None:
        """A program that is refused an access list sets the file's mode instead."""
        if self._call.text(name).startswith("system."):
            raise failure(errno.ENOTSUP)
        self._call.finish()


def _is_link(backing: str) -> bool:
    """Whether it is a link that the job has made, which may lead to a file of the user's."""
    return not backing.startswith("/proc/") and os.path.islink(backing)


_F = FileCall
_CREATE = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
#: The answer to each system call. An architecture may lack the older ones.
ANSWERS: dict[str, Callable[..., None]] = {
    "stat": partial(_F.look, how=_Look(0, True, 1, _STAT_BYTES)),
    "lstat": partial(_F.look, how=_Look(0, False, 1, _STAT_BYTES)),
    "newfstatat": partial(_F.look, how=_Look(1, 3, 2, _STAT_BYTES)),
    "statx": partial(_F.look, how=_Look(1, 2, 4, 256)),
    "statfs": partial(_F.look, how=_Look(0, True, 1, 120)),
    "access": partial(_F.look, how=_Look(0, True)),
    "faccessat": partial(_F.look, how=_Look(1, True)),
    "faccessat2": partial(_F.look, how=_Look(1, 3)),
    "readlink": partial(_F.look, how=_Look(0, False, 1)),
    "readlinkat": partial(_F.look, how=_Look(1, False, 2)),
    "openat": _F.openat,
    "open": lambda f, *rest: f.openat(_CWD, *rest),
    "creat": lambda f, path, mode, *_: f.openat(_CWD, path, _CREATE, mode),
    "getdents64": _F.getdents64,
    "getcwd": _F.getcwd,
    "chdir": partial(_F.use, verb="enter"),
    "execve": _F.execve,
    "inotify_add_watch": partial(_F.use, verb="watch", position=1),
    "mkdirat": _F.mkdirat,
    "mkdir": lambda f, *rest: f.mkdirat(_CWD, *rest),
    "mknodat": _F.mknodat,
    "mknod": lambda f, *rest: f.mknodat(_CWD, *rest),
    "symlinkat": _F.symlinkat,
    "symlink": lambda f, target, path, *_: f.symlinkat(target, _CWD, path),
    "linkat": _F.linkat,
    "link": lambda f, old, new, *_: f.linkat(_CWD, old, _CWD, new, 0),
    "unlinkat": _F.unlinkat,
    "unlink": lambda f, path, *_: f.unlinkat(_CWD, path, 0),
    "rmdir": lambda f, path, *_: f.unlinkat(_CWD, path, _REMOVE_FOLDER),
    "renameat2": _F.renameat2,
    "renameat": lambda f, *given: f.renameat2(*given[:4], 0),
    "rename": lambda f, old, new, *_: f.renameat2(_CWD, old, _CWD, new, 0),
    "truncate": _F.truncate,
    "fchmodat2": _F.chmod,
    "fchmodat": lambda f, *given: f.chmod(*given[:3], 0),
    "fchmod": lambda f, descriptor, mode, *_: f.chmod(descriptor, 0, mode, EMPTY_PATH),
    "chmod": lambda f, path, mode, *_: f.chmod(_CWD, path, mode, 0),
    "utimensat": _F.utimensat,
    "futimesat": _F.utimes,
    "utimes": lambda f, *rest: f.utimes(_CWD, *rest),
    "utime": lambda f, *rest: f.utimes(_CWD, *rest, layout="2q"),
    "fchownat": lambda f, *given: f.ignore(*given[:2], given[4]),
    "fchown": lambda f, descriptor, *_: f.ignore(descriptor, 0, EMPTY_PATH),
    "chown": lambda f, path, *_: f.ignore(_CWD, path, 0),
    "lchown": lambda f, path, *_: f.ignore(_CWD, path, _NO_FOLLOW),
    **dict.fromkeys(("getxattr", "listxattr"), _F.read_attribute),
    **dict.fromkeys(("lgetxattr", "llistxattr"), partial(_F.read_attribute, flags=_NO_FOLLOW)),
    **{
        f"{prefix}{verb}xattr": _F.write_attribute
        for prefix in ("", "l", "f")
        for verb in ("set", "remove")
    },
}
