"""Which program runs in the place of one that a launch command starts.

The gatekeeper asks at each ``execve``. So it does not matter how a script finds its Python, or
whether Slurm is installed.
"""

import hashlib
import os
import re
from pathlib import Path

from meshtrace.machine.files.views import View
from meshtrace.machine.programs.installing import folder_in, write_script

_PYTHON = re.compile(r"python[\d.]*t?")
_RELAY = str(Path(__file__).with_name("relay.py"))


def is_python(program: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(program)) is not None


def is_python_script(file: str) -> bool:
    """Return whether a file's ``#!`` line names Python."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return False
    with open(file, "rb") as script:
        line = os.fsdecode(script.readline(512))
    return line.startswith("#!") and any(map(is_python, line[2:].split()))


def address_of(view: View) -> str:
    """Return the name of the abstract socket on which a launch command's dispatcher listens."""
    return hashlib.sha256(os.fsencode(view.folder)).hexdigest()


def replacement(view: View, path: str, backing: str) -> str | None:
    """Return our program for ``path``, whose real file is ``backing``. None lets that one run."""
    ours = Path(folder_in(view.root, for_launching=True))
    if os.path.dirname(path) in (str(ours), view.folder):
        return None
    if (same_name := ours / os.path.basename(path)).is_file():
        return str(same_name)
    if not (is_python(path) or is_python_script(backing)):
        return None
    script = [] if is_python(path) else [path]
    relay = Path(view.folder, hashlib.sha256(os.fsencode("".join(script))).hexdigest())
    if not relay.exists():
        write_script(relay, [str(ours / ".interpreter"), "-IS", _RELAY, address_of(view), *script])
    return str(relay)
