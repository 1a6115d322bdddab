"""Holds back what a script prints in its later steps, and shows only the end of it."""

import os
import sys
import tempfile
from collections import deque

_LAST_LINES = 5
_LAST_BYTES = 1 << 12
_STREAMS = (1, 2)


class HeldOutput:
    def __init__(self) -> None:
        _flush()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._own = [os.dup(each) for each in _STREAMS]
        for each in _STREAMS:
            os.dup2(self._file.fileno(), each)

    def release(self) -> None:
        _flush()
        for own, each in zip(self._own, _STREAMS, strict=True):
            os.dup2(own, each)
        number = self._file.fileno()
        start = max(os.fstat(number).st_size - _LAST_BYTES, 0)
        lines = os.pread(number, _LAST_BYTES, start).splitlines(keepends=True)
        self._file.close()
        is_cut = start or len(lines) > _LAST_LINES
        os.write(2, b"".join([b"...\n" if is_cut else b"", *deque(lines, _LAST_LINES)]))


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
