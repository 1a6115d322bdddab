"""A file of JSON lines, which any process appends to and each reader follows at its own pace."""

import json
import posix  # The functions of `os` may be patched to go through an overlay.
from collections.abc import Iterable
from typing import Any

#: Given to ``posix.stat`` as ``dir_fd``, with an absolute path, it asks about the real file.
PAST_THE_OVERLAY = 0x7FFF_FFFE


class Log:
    def __init__(self, path: str, *, from_now: bool = False) -> None:
        self.path = path
        self._offset = self.size() if from_now else 0

    def size(self) -> int:
        try:
            return posix.stat(self.path, dir_fd=PAST_THE_OVERLAY).st_size
        except FileNotFoundError:
            return 0

    def append(self, entries: Iterable[object]) -> None:
        """Add the entries in one write, so that those of two processes never mix."""
        if text := "".join(f"{json.dumps(entry)}\n" for entry in entries):
            descriptor = posix.open(self.path, posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT)
            try:
                posix.write(descriptor, text.encode())
            finally:
                posix.close(descriptor)

    def read(self, end: int | None = None) -> list[Any]:
        """Return the entries that this object has not yet returned, up to the byte ``end``."""
        count = (self.size() if end is None else end) - self._offset
        if count <= 0:
            return []
        descriptor = posix.open(self.path, posix.O_RDONLY)
        try:
            text = posix.pread(descriptor, count, self._offset)
        finally:
            posix.close(descriptor)
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        return [json.loads(line) for line in text.splitlines()]
