"""A sign of life on stderr, for work that takes long."""

import shutil
import sys
import time
from typing import Self

from meshtrace.ir.words import one_line

_TERMINAL_DELAY = 1.0
_LOG_INTERVAL = 10.0


class ProgressLine:
    """Call it with what is going on. A terminal gets one changing line, a log an occasional one."""

    def __init__(self) -> None:
        self._start = self._logged = time.monotonic()
        self._shown = False

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        line = f"meshtrace [{now - self._start:.0f} s] {one_line(text)}"
        if sys.stderr.isatty():
            if now - self._start > _TERMINAL_DELAY:
                width = shutil.get_terminal_size().columns - 1
                print(f"\r{line[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
                self._shown = True
        elif now - self._logged > _LOG_INTERVAL:
            print(line, file=sys.stderr, flush=True)
            self._logged = now

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = False

    def restart(self) -> None:
        self._start = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
