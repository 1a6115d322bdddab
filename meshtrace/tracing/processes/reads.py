"""Which files a workload reads, and that it reads them as they are now."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from meshtrace._torch.frames import is_called_by_importlib, is_own_file
from meshtrace._torch.patch_stack import wrapped_attribute
from meshtrace.machine.files.views import View
from meshtrace.tracing.processes.protocol import Access, stamp_of

#: Bytecode is trusted if it was written this long after its source's last change of any kind.
_DOUBTFUL_NANOSECONDS = 2 * 10**9


def without_stale_bytecode() -> contextlib.AbstractContextManager[None]:
    """Distrust bytecode that is hardly newer than its source.

    Bytecode misses an edit of the same length, if that leaves the file's time in its second.
    """

    def wrap(original: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        def path_stats(loader: SourceFileLoader, path: str) -> dict[str, Any]:
            stamps = map(stamp_of, (importlib.util.cache_from_source(path), path))
            bytecode, source = stamps if is_own_file(path) else (None, None)
            if bytecode and source and bytecode[0] < source[1] + _DOUBTFUL_NANOSECONDS:
                raise OSError  # This is how a loader says that bytecode cannot be checked.
            return original(loader, path)

        return path_stats

    return wrapped_attribute(SourceFileLoader, "path_stats", wrap)


def log_reads(view: View) -> None:
    """From now on, in forks too, add a line to the log for each own file that is opened.

    A folder that is listed counts, and so do the places where a missing module could have been.
    """
    log, seen = view.reads(), set()

    def note(given: object, access: Access) -> None:
        path = os.path.abspath(given) if isinstance(given, str | os.PathLike) else None
        if not isinstance(path, str) or (path, access) in seen:
            return
        seen.add((path, access))
        if path.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        is_own = is_own_file(os.path.join(path, "") if access == "list" else path)
        if is_own and not path.startswith(("/proc/", "/sys/", "/dev/", view.root)):
            log.append([(path, access, stamp_of(path))])

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
                note(path, "read")
            if flags & os.O_ACCMODE:
                note(path, "write")
        elif event in ("os.listdir", "os.scandir") and not is_called_by_importlib():
            note(arguments[0] or os.curdir, "list")

    class LastFinder:
        @staticmethod
        def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
            for folder in path or sys.path:
                stem = os.path.join(folder, name.rpartition(".")[2])
                note(f"{stem}.py", "read")
                note(os.path.join(stem, "__init__.py"), "read")

    sys.addaudithook(audit)
    sys.meta_path.append(LastFinder)
