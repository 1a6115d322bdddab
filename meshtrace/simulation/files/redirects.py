"""Python's own functions on files, made to go through an overlay."""

import errno
import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

from meshtrace._torch import frames, patches
from meshtrace._torch.layers import standing_for
from meshtrace.simulation.files.overlay import Overlay, Place, failure

Function = Callable[..., Any]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: Names for files that are already open, which must not be followed to those files.
_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/")
_LOOKING = ("stat", "lstat", "access", "readlink", "statvfs", "listxattr", "getxattr")
_NOT_FOLLOWING = ("lstat", "readlink")
#: These change nothing that a job would read back, so on the user's files they are left out.
_TOUCHING = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")


class _Entry:
    """As much of ``os.DirEntry`` as can be had from a path."""

    def __init__(self, name: Any, path: Any, whole: str) -> None:
        self.name, self.path, self._whole = name, path, whole

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and os.path.isdir(self._whole)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and os.path.isfile(self._whole)


class _Entries(Iterator[_Entry], AbstractContextManager["_Entries"]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


class Redirects:
    """A method that is named like a function of ``os`` takes that function first."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        #: The path by which each descriptor of a folder was opened.
        self._folders: dict[int, str] = {}

    def _place(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place | None:
        """None for what is no concern of the overlay's."""
        if isinstance(path, int):
            is_folder = path in self._folders and stat.S_ISDIR(os.fstat(path).st_mode)
            return self._overlay.find(self._folders[path]) if is_folder else None
        if not (name := os.fsdecode(path)) or name.startswith(_DESCRIPTORS):
            return None
        if dir_fd is not None and not os.path.isabs(name):
            if dir_fd not in self._folders:
                raise failure(errno.EACCES, path)  # Nothing tells whose folder this is.
            name = os.path.join(self._folders[dir_fd], name)
        return self._overlay.find(name, follow=follow)

    def _existing(self, place: Place, path: object) -> str:
        if place.backing is None or place.mode is None:
            raise failure(errno.ENOENT, path if isinstance(path, int) else os.fspath(path))  # type: ignore[call-overload]
        return place.backing

    def for_reading(self, path: Any) -> Any:
        """The real path to give to native code that reads this one."""
        place = None if self._overlay.is_untouched else self._place(path)
        return path if place is None else self._existing(place, path)

    def for_writing(self, path: Any, *, keep: bool = False) -> Any:
        if (place := self._place(path)) is None:
            return path
        is_open = self._overlay.is_open(place)
        return place.backing if is_open else self._overlay.for_writing(place, keep=keep)

    def open(
        self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        overlay = self._overlay
        overlay.looked_at = path
        only_reads = dir_fd is None and not flags & _WRITING
        if only_reads and overlay.is_untouched and os.path.isfile(path):
            return real(path, flags, mode)  # Importing a large library opens thousands.
        place = self._place(path, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if place is None:
            return real(path, flags, mode, dir_fd=dir_fd)
        exists = place.mode is not None
        if not flags & os.O_CREAT:
            self._existing(place, path)
        elif exists and flags & os.O_EXCL:
            raise failure(errno.EEXIST, os.fspath(path))
        backing = place.backing
        is_file = not (place.is_folder or stat.S_ISLNK(place.mode or 0))
        if flags & _WRITING and is_file and not overlay.is_open(place):
            backing = overlay.for_writing(place, keep=not flags & os.O_TRUNC)
            flags |= os.O_CREAT
        descriptor = real(backing, flags, mode)
        if place.is_folder:
            self._folders[descriptor] = place.path
        return descriptor

    def look(self, real: Function, path: Any, *args: object, **kwargs: Any) -> object:
        self._overlay.looked_at = path
        if self._overlay.is_untouched:
            return real(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", real.__name__ not in _NOT_FOLLOWING)
        if isinstance(path, int) or not (place := self._place(path, kwargs.get("dir_fd"), follow)):
            return real(path, *args, **kwargs)
        if real.__name__ == "access" and place.mode is None:
            return False
        kwargs.pop("dir_fd", None)
        return real(self._existing(place, path), *args, **kwargs)

    def touch(self, real: Function, path: Any, *args: object, **kwargs: Any) -> None:
        follow = kwargs.get("follow_symlinks", real.__name__ != "lchown")
        if isinstance(path, int) or not (place := self._place(path, kwargs.get("dir_fd"), follow)):
            return real(path, *args, **kwargs)
        backing = self._existing(place, path)
        if self._overlay.is_own(place) or self._overlay.is_open(place):
            kwargs.pop("dir_fd", None)
            real(backing, *args, **kwargs)

    def truncate(self, real: Function, path: Any, length: int) -> None:
        if not isinstance(path, int):
            self.for_reading(path)
            path = self.for_writing(path, keep=True)
        real(path, length)

    def listdir(self, real: Function, path: Any = os.curdir) -> list[Any]:
        self._overlay.looked_at = path
        if self._overlay.is_untouched or not (place := self._place(path or os.curdir)):
            return real(path)
        self._existing(place, path or os.curdir)
        names = self._overlay.names_in(place)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, real: Function, path: Any = os.curdir) -> object:
        self._overlay.looked_at = path
        if self._overlay.is_untouched or not (place := self._place(path or os.curdir)):
            return real(path)
        start = "" if isinstance(path, int) else os.fspath(path or os.curdir)
        return _Entries(
            _Entry(name, os.path.join(start, name), os.path.join(place.path, os.fsdecode(name)))
            for name in self.listdir(real, path)
        )

    def _new(self, path: Any, dir_fd: int | None) -> Place | None:
        """The place of something that is to be made, unless the real function is to make it."""
        place = self._place(os.fsdecode(path).rstrip(os.sep) or path, dir_fd, follow=False)
        if place is not None and place.mode is not None:
            raise failure(errno.EEXIST, os.fspath(path))
        return None if place is None or self._overlay.is_open(place) else place

    def mkdir(
        self, real: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> None:
        if (place := self._new(path, dir_fd)) is None:
            return real(path, mode, dir_fd=dir_fd)
        self._overlay.make_folder(place)

    def mkfifo(
        self, real: Function, path: Any, mode: int = 0o666, *, dir_fd: int | None = None
    ) -> None:
        if (place := self._new(path, dir_fd)) is None:
            return real(path, mode, dir_fd=dir_fd)
        real(self._overlay.for_writing(place, keep=False), mode)

    def symlink(
        self,
        real: Function,
        src: Any,
        dst: Any,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        if (place := self._new(dst, dir_fd)) is None:
            return real(src, dst, dir_fd=dir_fd)
        self._overlay.make_link(place, os.fsdecode(src))

    def link(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        old = self._place(src, options.get("src_dir_fd"))
        new = self._new(dst, options.get("dst_dir_fd"))
        if old is None or (new is None and self._overlay.is_open(old)):
            return real(src, dst, **options)
        self._existing(old, src)
        if new is None:  # Writing through the new name would change the user's file.
            raise failure(errno.EXDEV, os.fspath(src))
        self._overlay.give_name(old, new)

    def remove(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        place = self._place(path, dir_fd, follow=False)
        if place is None or self._overlay.is_in_open_folder(place):
            return real(path, dir_fd=dir_fd)
        self._existing(place, path)
        if place.is_folder != (real.__name__ == "rmdir"):
            raise failure(errno.EISDIR if place.is_folder else errno.ENOTDIR, os.fspath(path))
        if place.is_folder and self._overlay.names_in(place):
            raise failure(errno.ENOTEMPTY, os.fspath(path))
        self._overlay.remove(place)

    unlink = rmdir = remove

    def rename(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        overlay = self._overlay
        old = self._place(src, options.get("src_dir_fd"), follow=False)
        new = self._place(dst, options.get("dst_dir_fd"), follow=False)
        if old is None or new is None or all(map(overlay.is_in_open_folder, (old, new))):
            return real(src, dst, **options)
        backing = self._existing(old, src)
        if old.path == new.path:
            return
        if new.mode is not None and old.is_folder != new.is_folder:
            raise failure(errno.EISDIR if new.is_folder else errno.ENOTDIR, os.fspath(dst))
        if new.is_folder and overlay.names_in(new):
            raise failure(errno.ENOTEMPTY, os.fspath(dst))
        if new.path.startswith(old.path + os.sep):
            raise failure(errno.EINVAL, os.fspath(dst))
        if overlay.is_in_open_folder(new):
            (shutil.copytree if old.is_folder else shutil.copyfile)(old.path, new.path)
        elif overlay.is_in_open_folder(old):
            overlay.take_in(backing, new)
            return
        else:
            overlay.give_name(old, new)
        overlay.remove(old)

    replace = rename

    def chdir(self, real: Function, path: Any) -> None:
        place = self._place(path)
        real(path if place is None else self._existing(place, path))
        self._overlay.cwd = place.path if place and place.path != place.backing else None

    def getcwd(self, real: Function) -> str:
        return self._overlay.cwd or real()


def _with_opener(original: Function, position: int) -> Function:
    """The file keeps the name that the script gave, and ``os.open`` finds what stands for it."""

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags, 0o666)

    def opened(*args: object, **kwargs: object) -> object:
        if len(args) <= position and kwargs.get("opener") is None:
            kwargs["opener"] = opener
        return original(*args, **kwargs)

    return opened


def _only_for_packages(original: Function) -> Function:
    def set_data(loader: object, path: str, *args: object, **kwargs: object) -> None:
        if frames.package_of(path) or not frames.is_user_file(path):
            original(loader, path, *args, **kwargs)

    return set_data


@contextmanager
def redirected(redirects: Redirects) -> Iterator[None]:
    patch, replaced = patches.SCRATCH_FILES, dict[int, object]()

    def through(method: Function) -> Callable[[Function], Function]:
        def wrap(real: Function) -> Function:
            # A partial does not bind as a method when a class holds it, nor does the real one.
            return replaced.setdefault(  # type: ignore[return-value]
                id(real), functools.update_wrapper(functools.partial(method, real), real)
            )

        return wrap

    def opening(real: Function, *args: object, **kwargs: object) -> object:
        return _with_opener(real, 7)(*args, **kwargs)

    methods = dict.fromkeys(_LOOKING, redirects.look) | dict.fromkeys(_TOUCHING, redirects.touch)
    with ExitStack() as stack:
        for name in (target.attribute for target in patch.targets if target.owner == "os"):
            if hasattr(os, name):
                wrap = through(methods.get(name) or getattr(redirects, name))
                stack.enter_context(patch.applied_to(os, name, wrap))
        for ending in ("builtins.open", "io.open"):
            stack.enter_context(patch.applied_at(ending, through(opening)))
        stack.enter_context(
            patch.applied_at("FileIO", lambda c: standing_for(c, _with_opener(c, 3)))
        )
        stack.enter_context(patch.applied_at("set_data", _only_for_packages))
        # Modules such as tarfile took the real functions when they were imported.
        for name, module in list(sys.modules.items()):
            if name in sys.stdlib_module_names and name[0] != "_" and name != "posix":
                for key, value in list(vars(module).items()):
                    if id(value) in replaced:
                        stack.enter_context(
                            patch.applied_to(module, key, lambda v: replaced[id(v)])
                        )
        yield
