"""A sign of life on stderr, for work that takes long."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from meshtrace.ir.words import one_line

_TERMINAL_DELAY = 1.0
_LOG_INTERVAL = 10.0


class ProgressLine:
    """Call it with what is going on. A terminal gets one changing line, a log an occasional one."""

    def __init__(self) -> None:
        self._live = Live(
            console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._start = self._logged = time.monotonic()

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        line = f"meshtrace [{now - self._start:.0f} s] {one_line(text)}"
        if not sys.stderr.isatty():
            if now - self._logged > _LOG_INTERVAL:
                print(line, file=sys.stderr, flush=True)
                self._logged = now
        elif now - self._start > _TERMINAL_DELAY:
            self._live.start()
            self._live.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)

    def clear(self) -> None:
        self._live.stop()

    def restart(self) -> None:
        self._start = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
