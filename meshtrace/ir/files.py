"""Reading text that people and tools may have touched, and writing it all or not at all."""

import os
import re
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from meshtrace.errors import FormatError, MeshtraceError
from meshtrace.ir.cost import format_bytes

_CONFLICT = re.compile(r"^[ \t]*(<{7}|={7}|>{7}|\|{7})(?:\s|$)", re.MULTILINE)


def read_text(path: Path, limit: int) -> str:
    """Return a UTF-8 file's text, with any line endings made ``\\n``."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_too_large = os.fstat(file.fileno()).st_size > limit
            text = "" if is_too_large else file.read(limit + 1)
    except OSError as error:
        raise FormatError(path, None, f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FormatError(path, None, "not UTF-8 text; save it as UTF-8") from None
    if is_too_large or len(text) > limit:
        raise FormatError(path, None, f"larger than the limit of {format_bytes(limit)}")
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise FormatError(path, line, f"unresolved merge conflict marker {marker[1]}")
    return text


def safe_name(name: str) -> str:
    """Return a file name for ``name``.

    Names that had to be changed get a hash, to stay distinct.
    """
    cleaned = re.sub(r"[^\w\[\]=,+.-]|^\.", "_", name, flags=re.ASCII)[:120]
    if cleaned == name and name:
        return name
    from hashlib import sha256

    return f"{cleaned}-{sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def write_files(changes: Mapping[Path, str | bytes | None]) -> None:
    """Write each file, or delete it for None. No file changes until every new one is on disk."""
    staged: dict[Path, Path] = {}
    path = Path()
    try:
        for path, content in changes.items():
            if content is None:
                continue
            target = path.resolve()
            if target.is_dir():
                raise MeshtraceError(f"cannot write {path}: it is a folder")
            data = content.encode() if isinstance(content, str) else content
            if path.exists() and not path.is_file():
                path.write_bytes(data)  # A device or a pipe is written to, never replaced.
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            staged[target] = draft = target.with_name(f".{os.urandom(6).hex()}.tmp")
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
        with _uninterrupted():
            for path, draft in staged.items():
                os.replace(draft, path)
            for path, content in changes.items():
                if content is None:
                    path.unlink(missing_ok=True)
    except OSError as error:
        raise MeshtraceError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in staged.values():
            draft.unlink(missing_ok=True)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in caught:
            signal.raise_signal(pending)
