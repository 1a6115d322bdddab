"""``np.memmap`` of a large file, without a copy of that file until the script writes to it.

NumPy opens a file for writing by default, though most scripts only read their data. So the file is
mapped privately at first. At a write, the mapping moves to the copy in the scratch folder.
"""

import contextlib
import ctypes
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy

from meshtrace._torch import patches
from meshtrace._torch.patching import together
from meshtrace.machine.files.copying import LARGE_BYTES
from meshtrace.machine.files.mappings import remap

Function = Callable[..., Any]
#: MAP_NORESERVE, without which a private mapping cannot be larger than the machine's memory.
_UNRESERVED = 0x4000
#: The bits of /proc/PID/pagemap for a page that is in memory, in swap, and of a file.
_PRESENT, _SWAPPED, _OF_A_FILE = (numpy.uint64(1 << bit) for bit in (63, 62, 61))
_PAGES_A_READ = 1 << 20


class _PrivateMap:
    def __init__(self, memory: mmap.mmap, path: str, offset: int) -> None:
        self._memory, self._path, self._offset = memory, path, offset
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file).atexit = False
        remap(self._start, len(memory), mmap.MAP_PRIVATE | _UNRESERVED, self._file, offset)
        self._original = os.fstat(self._file)

    def _at_its_path(self) -> os.stat_result | None:
        try:
            found = os.stat(self._path)
        except OSError:
            return None
        return found if found.st_size == self._original.st_size else None

    def share_if_copied(self) -> None:
        """Follow a write that a peer or another array has made."""
        if (found := self._at_its_path()) and not os.path.samestat(found, self._original):
            self.share()

    def share(self) -> None:
        """Map the scratch copy in place of the file, with the pages that were written so far."""
        if _private.pop(id(self._memory), None) is None or self._memory.closed:
            return
        # If the script has renamed the file, its descriptor leads to the new name. If it has
        # deleted it, nobody else could read the writes.
        path = self._path if self._at_its_path() else f"/proc/self/fd/{self._file}"
        with contextlib.suppress(FileNotFoundError), open(path, "r+b") as copy:
            for page in self._written_pages():
                self._write_changes(page * mmap.PAGESIZE, copy.fileno())
            remap(self._start, len(self._memory), mmap.MAP_SHARED, copy.fileno(), self._offset)

    def _write_changes(self, start: int, copy: int) -> None:
        """Write only the changed bytes of a page, since a peer may have written others."""
        ours, place = self._memory[start : start + mmap.PAGESIZE], self._offset + start
        pages = (ours, os.pread(self._file, len(ours), place), os.pread(copy, len(ours), place))
        now, before, theirs = (numpy.frombuffer(each, numpy.uint8) for each in pages)
        if len(changed := numpy.flatnonzero(now != before)):
            merged = numpy.where(now != before, now, theirs)[changed[0] : changed[-1] + 1]
            os.pwrite(copy, merged.tobytes(), place + int(changed[0]))

    def close(self) -> None:
        """Share the mapping if anything has written to it.

        A write through a tensor or a plain array shows only in the kernel's count of pages.
        """
        maps = Path("/proc/self/smaps").read_text(errors="replace")
        counts = re.search(rf"(?ms)^{self._start:x}-.*?^Anonymous: +(\d+).*?^Swap: +(\d+)", maps)
        if counts is None or counts.groups() != ("0", "0"):
            self.share()
        _private.pop(id(self._memory), None)

    def _written_pages(self) -> list[int]:
        count, pages = -(-len(self._memory) // mmap.PAGESIZE), []
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            table.seek(self._start // mmap.PAGESIZE * 8)
            for first in range(0, count, _PAGES_A_READ):
                data = table.read(8 * min(_PAGES_A_READ, count - first))
                bits = numpy.frombuffer(data, numpy.uint64)
                is_own = (bits & (_PRESENT | _SWAPPED) != 0) & (bits & _OF_A_FILE == 0)
                pages += (numpy.flatnonzero(is_own) + first).tolist()
        return pages


#: By the id of the mmap object, which all views of an array share.
_private: dict[int, _PrivateMap] = {}


def _mapping_privately(original: Function) -> Function:
    def __new__(
        subtype: type,
        filename: Any,
        dtype: Any = numpy.uint8,
        mode: str = "r+",
        *args: object,
        **kwargs: object,
    ) -> object:
        is_path = mode in ("r+", "readwrite") and isinstance(filename, str | os.PathLike)
        if (
            is_path
            and os.path.isfile(filename)
            and (size := os.path.getsize(filename)) >= LARGE_BYTES
        ):
            with tempfile.TemporaryFile() as hole:  # NumPy lays the array out over this.
                hole.truncate(size)
                array = original(subtype, hole, dtype, mode, *args, **kwargs)
                fits = os.fstat(hole.fileno()).st_size == size
            if fits:
                path = os.path.abspath(filename)
                array.filename = Path(path).resolve() if isinstance(filename, Path) else path
                offset = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
                private = _private[id(array._mmap)] = _PrivateMap(array._mmap, path, offset)
                weakref.finalize(array, private.close).atexit = False
                return array
        return original(subtype, filename, dtype, mode, *args, **kwargs)

    return __new__


def _after(action: Callable[[_PrivateMap], None], original: Function) -> Function:
    def method(array: Any, *args: object) -> object:
        if private := _private.get(id(array._mmap)):
            action(private)
        return original(array, *args)

    return method


def _sharing_if_written(original: Function) -> Function:
    """Share a mapping after an in-place op.

    NumPy wraps the result of ``array += 1``, which is the array itself.
    """

    def __array_wrap__(array: Any, result: Any, *args: object, **kwargs: object) -> object:
        if result is array and (private := _private.get(id(array._mmap))):
            private.share()
        return original(array, result, *args, **kwargs)

    return __array_wrap__


def lazy_memmaps() -> AbstractContextManager[None]:
    if not os.path.exists("/proc/self/pagemap"):
        return nullcontext()
    patch = patches.LAZY_MEMMAPS
    return together(
        patch.applied_at("__new__", _mapping_privately),
        patch.applied_at("__array_wrap__", _sharing_if_written),
        patch.applied_at("__getitem__", lambda f: _after(_PrivateMap.share_if_copied, f)),
        *(
            patch.applied_at(name, lambda f: _after(_PrivateMap.share, f))
            for name in ("__setitem__", "flush")
        ),
    )
