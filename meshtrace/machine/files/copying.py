"""Copying a file of the user's to the scratch folder, without filling in its holes."""

import contextlib
import errno
import os
import posix  # The functions of `os` may be patched to go through an overlay.
import stat
from collections.abc import Iterator

#: A file of this size is not copied where that can be avoided.
LARGE_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20


def copy_file(source: str, target: str) -> None:
    """Copy a file with its mode and times. If another process was faster, its copy stays."""
    unfinished = f"{os.path.dirname(target)}/.{os.getpid()}"
    with contextlib.ExitStack() as stack:
        stack.callback(posix.close, old := posix.open(source, os.O_RDONLY))
        found, room = posix.fstat(old), posix.statvfs(os.path.dirname(target))
        if found.st_blocks * 512 > room.f_bavail * room.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        stack.callback(posix.close, new := posix.open(unfinished, os.O_WRONLY | os.O_CREAT, 0o600))
        stack.callback(posix.unlink, unfinished)
        for start, end in _stretches_of_data(old, found.st_size):
            while start < end and (data := posix.pread(old, min(_CHUNK_BYTES, end - start), start)):
                start += posix.pwrite(new, data, start)
        posix.ftruncate(new, found.st_size)
        posix.chmod(unfinished, stat.S_IMODE(found.st_mode))
        posix.utime(unfinished, ns=(found.st_atime_ns, found.st_mtime_ns))
        with contextlib.suppress(FileExistsError):
            posix.link(unfinished, target)


def _stretches_of_data(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = posix.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole is left.
                return
            raise
        yield start, (end := posix.lseek(descriptor, start, os.SEEK_HOLE))
