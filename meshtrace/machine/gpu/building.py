"""Compiling device.cpp, once for each torch. The calling process does it, and loads no torch."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock

from meshtrace.errors import MeshtraceError

_SOURCE = Path(__file__).with_name("device.cpp")
_LINES_SHOWN = 12
_HOW_TO_GET_ONE = (
    "Install one (`apt install g++`, `dnf install gcc-c++`, or `xcode-select --install` on macOS), "
    'or name yours in CXX. With device="cpu", or --device cpu, none is needed.'
)


def device_library(say: Callable[[str], None]) -> str:
    """Return the path of the compiled device, and compile it if the cache has none."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise MeshtraceError("torch is not installed")
    torch = Path(spec.origin).parent
    parts = (_SOURCE.read_bytes(), (torch / "version.py").read_bytes(), platform.machine().encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "meshtrace")
    name = f"device-{hashlib.sha256(b''.join(parts)).hexdigest()[:16]}.so"
    if not os.path.isfile(library := folder / name):
        library = _writable(folder) / name
        with FileLock(library.with_suffix(".lock")):
            if not library.is_file():
                say("compiling the cuda device, once for this torch")
                _compile(torch, library)
    return str(library.absolute())


def _writable(folder: Path) -> Path:
    """Return the folder. A user with no home, as in some containers, gets a temporary one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(_temporary_folder().name)
    return folder


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="meshtrace-device-")


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for words in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(words[0]):
            return words
    lack = f"CXX names {named[0]}, which was not found" if named else "none was found"
    raise MeshtraceError(f'device="cuda" needs a C++ compiler, and {lack}. {_HOW_TO_GET_ONE}')


def _compile(torch: Path, library: Path) -> None:
    compiler, unfinished = _compiler(), library.with_suffix(".part")
    command = [
        *(*compiler, "-std=c++20", "-O1", "-w", "-shared", "-fPIC", str(_SOURCE)),
        *(f"-I{torch / 'include'}", f"-L{torch / 'lib'}", "-o", str(unfinished)),
        *("-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
    if sys.platform == "darwin":
        command.append(f"-Wl,-rpath,{torch / 'lib'}")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode or not unfinished.is_file():
        output = "".join(f"\n  {line}" for line in done.stderr.splitlines()[-_LINES_SHOWN:])
        raise MeshtraceError(
            f'{compiler[0]} could not compile {_SOURCE}, which device="cuda" needs. That takes a '
            f"C++ compiler that knows C++20. {_HOW_TO_GET_ONE}{output}"
        )
    unfinished.replace(library)
