"""The caches that a run may add files to: downloads, compiled kernels and bytecode.

The run writes them in the scratch folder like any other file, except that all its ranks share them.
When it is over, the caller adds the new files to the real cache. None is ever changed or deleted.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from meshtrace.machine.files.views import FileChange

#: The time stamp of a file of weights that has holes in their place. No real cache may get one.
HOLLOW_MTIME = 1
#: Python writes a file of bytecode under its name and a number, and then renames it.
_BYTECODE = re.compile(r".*/(site|dist)-packages/(.*/)?__pycache__(/[^/]+\.pyc(\.\d+)?)?")
#: A part of the hub's folder for one repository.
_HUB_ENTRY = re.compile(r"[a-z]+s--[^/]+/(?P<part>blobs|snapshots|refs|\.no_exist)/.+")
#: What Inductor itself writes, in a folder that the user may also keep other files in.
_COMPILED = re.compile(
    r"([^/]*/)?(\w\w/c\w{30,}[\w.]*|(fxgraph|aotautograd|triton|precompiled_headers|cache)/.+)"
)


class Caches(NamedTuple):
    """The start of the paths in each cache."""

    hub: str
    #: It holds what a script has computed, perhaps from stand-ins, so it gains nothing.
    datasets: str
    torch_hub: str
    inductor: str

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> "Caches":
        def folder(*choices: str | None) -> str:
            path = os.path.expandvars(os.path.expanduser(next(filter(None, choices))))
            return f"{os.path.realpath(path)}/"

        get = variables.get
        home = folder(get("XDG_CACHE_HOME"), "~/.cache")
        hugging_face = folder(get("HF_HOME"), f"{home}huggingface")
        # Inductor's own folder ends in the user's name.
        temporary = f"{folder(tempfile.gettempdir())}torchinductor_"
        return cls(
            folder(get("HF_HUB_CACHE"), get("HUGGINGFACE_HUB_CACHE"), f"{hugging_face}hub"),
            folder(get("HF_DATASETS_CACHE"), f"{hugging_face}datasets"),
            f"{folder(get('TORCH_HOME'), f'{home}torch')}hub/checkpoints/",
            folder(given) if (given := get("TORCHINDUCTOR_CACHE_DIR")) else temporary,
        )

    def apart_from(self, project: str) -> "Caches":
        """Leave out a cache that holds the project's own folder, and so its checkpoints."""
        inside = f"{os.path.realpath(project)}/"
        return Caches(*(f"{os.devnull}/" if inside.startswith(each) else each for each in self))


def is_cached(path: str, caches: Sequence[str]) -> bool:
    return f"{path}/".startswith(tuple(caches)) or bool(_BYTECODE.fullmatch(path))


def keep_new_files(changes: Iterable[FileChange], caches: Caches, scratch: str) -> None:
    """Add to the real caches what a run, whose folder is ``scratch``, has fetched or compiled."""
    latest = {change.path: change for change in sorted(changes, key=lambda change: change.time)}
    for change in latest.values():
        if (change.backing or "").startswith(f"{scratch}/"):
            with contextlib.suppress(OSError):  # A cache may be read-only, or have it already.
                if _is_worth_keeping(change, caches):
                    _add(Path(str(change.backing)), Path(change.path))


def _is_worth_keeping(change: FileChange, caches: Caches) -> bool:
    path, backing = change.path, Path(str(change.backing))
    if path.startswith(caches.hub):
        entry = _HUB_ENTRY.fullmatch(path.removeprefix(caches.hub))
        if entry and entry["part"] == "snapshots":
            blob = os.path.join(os.path.dirname(path), backing.readlink())
            return os.path.isfile(os.path.normpath(blob))
        return entry is not None and (entry["part"] != "blobs" or _is_download(change))
    if path.startswith(caches.torch_hub):
        return _is_download(change)
    is_inductors = path.startswith(caches.inductor) and _COMPILED.fullmatch(
        path.removeprefix(caches.inductor)
    )
    is_compiled = bool(is_inductors or (path.endswith(".pyc") and _BYTECODE.fullmatch(path)))
    return is_compiled and backing.is_file() and not backing.is_symlink()


def _is_download(change: FileChange) -> bool:
    """Return whether a file was downloaded.

    A download has a temporary name until it is whole, and is never written after that.
    """
    backing = Path(str(change.backing))
    written = backing.stat().st_mtime_ns - time.time_ns() + time.monotonic_ns()
    is_whole = backing.stat().st_mtime != HOLLOW_MTIME
    return is_whole and backing.suffix in (".incomplete", ".partial") and written <= change.time


def _add(backing: Path, path: Path) -> None:
    """Add a file to the real cache.

    Creating a link never replaces a file, and shows no half-written one.
    """
    if os.path.lexists(path) or not (backing.is_symlink() or backing.is_file()):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if backing.is_symlink():
        return path.symlink_to(backing.readlink())
    try:
        path.hardlink_to(backing)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".incomplete") as copy:
            path.hardlink_to(shutil.copy2(backing, copy.name))
