"""Python's own functions on files, made to go through an overlay."""

import errno
import functools
import os
import posix
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

from meshtrace._torch import frames, patches
from meshtrace._torch.patch_stack import standing_for
from meshtrace.machine.files.operations import Operations
from meshtrace.machine.files.overlay import Overlay, Place
from meshtrace.machine.files.refusals import Refused, report
from meshtrace.machine.files.views import View

Function = Callable[..., Any]
_LOOKING = ("stat", "lstat", "access", "readlink", "statvfs", "listxattr", "getxattr")
_TOUCHING = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
_NOT_FOLLOWING = ("lstat", "readlink", "lchown")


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

    def __init__(self, view: View) -> None:
        #: The path by which each descriptor of a folder was opened.
        self._folders: dict[int, str] = {}
        self.enter(view)

    def enter(self, view: View) -> None:
        self._overlay, self._lock = Overlay(view), threading.RLock()
        self._operations = Operations(self._overlay)

    @contextmanager
    def _place(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Iterator[Place]:
        """Give the place of a path, and put the path into an error that the block raises."""
        try:
            with self._lock:
                self._overlay.catch_up()
                if isinstance(path, int):
                    whole = self._folders.get(path) if _is_folder(path) else f"/dev/fd/{path}"
                elif not (whole := os.fsdecode(path)):
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
                elif not whole.startswith("/"):
                    start = self._folders[dir_fd] if dir_fd is not None else posix.getcwd()
                    start = start if dir_fd is not None else self._overlay.shown_as(start)
                    whole = f"{start}/{whole}" if follow else f"{start}/{whole.rstrip('/')}"
                yield self._overlay.find(whole or f"/dev/fd/{path}", follow=follow)
        except Refused as refused:
            report(self._overlay.view, refused, frames.user_line())
            raise
        except OSError as error:
            error.filename = path if isinstance(path, int) else os.fspath(path)
            raise

    def real_path(self, path: Any, flags: int) -> str:
        """Return the path to give to native code that opens this one with these flags."""
        with self._place(path) as place:
            return self._operations.for_opening(place, flags)

    def open(
        self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        with self._place(path, dir_fd, not flags & (os.O_NOFOLLOW | os.O_EXCL)) as place:
            if flags & getattr(os, "O_TMPFILE", 0) & ~os.O_DIRECTORY:
                raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
            backing = self._operations.for_opening(place, flags)
        descriptor = real(backing, flags, mode)
        if place.is_folder:
            self._folders[descriptor] = place.path
        return descriptor

    def look(self, real: Function, path: Any, *args: object, **kwargs: Any) -> object:
        if isinstance(path, int):
            return real(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", real.__name__ not in _NOT_FOLLOWING)
        with self._place(path, kwargs.pop("dir_fd", None), follow) as place:
            if real.__name__ == "access" and place.mode is None:
                return False
            backing = place.existing()
            return real(
                os.fsencode(backing) if isinstance(path, bytes) else backing, *args, **kwargs
            )

    def touch(self, real: Function, path: Any, *args: object, **kwargs: Any) -> None:
        follow = kwargs.get("follow_symlinks", real.__name__ not in _NOT_FOLLOWING)
        with self._place(path, kwargs.pop("dir_fd", None), follow) as place:
            if backing := self._operations.for_touching(place):
                real(backing, *args, **kwargs)

    def truncate(self, real: Function, path: Any, length: int) -> None:
        real(path if isinstance(path, int) else self.real_path(path, os.O_WRONLY), length)

    def listdir(self, real: Function, path: Any = os.curdir) -> list[Any]:
        with self._place(os.curdir if path is None else path) as place:
            names = self._overlay.names_in(place)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, real: Function, path: Any = os.curdir) -> object:
        start = "" if isinstance(path, int) else os.fspath(path or os.curdir)
        with self._place(os.curdir if path is None else path) as place:
            names = self.listdir(real, path)
        return _Entries(
            _Entry(name, os.path.join(start, name), os.path.join(place.path, os.fsdecode(name)))
            for name in names
        )

    def mkdir(self, real: Function, path: Any, *args: int, **kwargs: Any) -> None:
        with self._place(path, kwargs.pop("dir_fd", None), follow=False) as place:
            self._operations.make(place, lambda backing: real(backing, *args, **kwargs))

    mkfifo = mkdir

    def symlink(self, real: Function, src: Any, dst: Any, *_: bool, **kwargs: Any) -> None:
        with self._place(dst, kwargs.get("dir_fd"), follow=False) as place:
            self._operations.make(place, functools.partial(real, src))

    def link(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        with (
            self._place(src, options.get("src_dir_fd"), follow=False) as old,
            self._place(dst, options.get("dst_dir_fd"), follow=False) as new,
        ):
            self._operations.link(old, new)

    def remove(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        with self._place(path, dir_fd, follow=False) as place:
            self._operations.remove(place, is_folder=real.__name__ == "rmdir")

    unlink = rmdir = remove

    def rename(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        with (
            self._place(src, options.get("src_dir_fd"), follow=False) as old,
            self._place(dst, options.get("dst_dir_fd"), follow=False) as new,
        ):
            if self._overlay.is_scratch(new) and not self._overlay.is_scratch(old):
                (shutil.copytree if old.is_folder else shutil.copyfile)(old.path, new.path)
                return (shutil.rmtree if old.is_folder else os.unlink)(old.path)
            self._operations.rename(old, new)

    replace = rename

    def chdir(self, real: Function, path: Any) -> None:
        with self._place(path) as place:
            real(place.existing())

    def getcwd(self, real: Function) -> str:
        return self._overlay.shown_as(real())


def _is_folder(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def _with_opener(original: Function, position: int) -> Function:
    """Open a file through the overlay.

    The file keeps the name that the script gave, and ``os.open`` finds what stands for it.
    """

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
