"""Which files a workload reads, and that it reads them as they are now."""

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from meshtrace._torch.frames import is_own_file
from meshtrace._torch.layers import wrapped_attribute
from meshtrace.worker.protocol import stamp_of

#: Bytecode is trusted if it was written this long after its source's last change of any kind.
_DOUBTFUL_NANOSECONDS = 2 * 10**9


def without_stale_bytecode() -> contextlib.AbstractContextManager[None]:
    """Bytecode misses an edit of the same length, if that leaves the file's time in its second."""

    def wrap(original: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        def path_stats(loader: SourceFileLoader, path: str) -> dict[str, Any]:
            stamps = map(stamp_of, (importlib.util.cache_from_source(path), path))
            bytecode, source = stamps if is_own_file(path) else (None, None)
            if bytecode and source and bytecode[0] < source[1] + _DOUBTFUL_NANOSECONDS:
                raise OSError  # This is how a loader says that bytecode cannot be checked.
            return original(loader, path)

        return path_stats

    return wrapped_attribute(SourceFileLoader, "path_stats", wrap)


def log_reads(log: str, label: str) -> None:
    """From now on, in forks too, add a line to the log for each own file that is opened."""
    descriptor, seen = os.open(log, os.O_WRONLY | os.O_APPEND), set()
    write, absolute = os.write, os.path.abspath

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], str | os.PathLike):
            return
        path, is_written = absolute(arguments[0]), bool(arguments[2] & os.O_ACCMODE)
        if (path, is_written) in seen or not isinstance(path, str):
            return
        seen.add((path, is_written))
        if path.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if is_own_file(path) and not path.startswith(("/proc/", "/sys/", "/dev/")):
            write(descriptor, f"{json.dumps([label, path, is_written, stamp_of(path)])}\n".encode())

    sys.addaudithook(note)
