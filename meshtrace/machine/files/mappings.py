"""Changing what lies behind memory that is mapped from a file."""

import ctypes
import mmap
import os
import posix

from meshtrace.machine.files.overlay import failure

_MAP_FIXED = 0x10


def unshare_memory() -> None:
    """Make each writable shared mapping private, so that writing to it changes no file."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as lines:
            shared = [line.split(maxsplit=5) for line in lines if " rw-s " in line]
    except FileNotFoundError:
        return
    for span, _, offset, _, _, *name in shared:
        start, end = (int(each, 16) for each in span.split("-"))
        path = "".join(name).rstrip("\n")
        if posix.access(path, os.R_OK):
            descriptor = posix.open(path, os.O_RDONLY)
            remap(start, end - start, mmap.MAP_PRIVATE, descriptor, int(offset, 16))
            posix.close(descriptor)
        else:
            contents = ctypes.string_at(start, end - start)
            remap(start, end - start, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(start, contents, end - start)


def remap(start: int, size: int, flags: int, descriptor: int, offset: int) -> None:
    """Put another writable mapping at an address that is in use."""
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_ssize_t
    function.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if function(start, size, access, flags | _MAP_FIXED, descriptor, offset) == -1:
        raise failure(ctypes.get_errno())
