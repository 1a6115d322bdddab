"""Which torch this is, and whether we support it."""

import importlib
import re
import warnings
from functools import cache

from meshtrace.errors import MeshtraceError

Version = tuple[int, int]
OLDEST, NEWEST = (2, 13), (2, 16)


def parse_version(text: str) -> Version:
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def torch_release() -> str:
    """Return the full version, such as ``2.13.0+cpu``. Calling this loads torch."""
    return str(importlib.import_module("torch").__version__)


def torch_version() -> Version:
    return parse_version(torch_release())


def check_version(text: str) -> str | None:
    """Raise for a torch that is too old, and return a warning for one that is newer than ours."""
    supported = f"torch {format_version(OLDEST)} to {format_version(NEWEST)}"
    if parse_version(text) < OLDEST:
        raise MeshtraceError(
            f"torch {text} is too old: meshtrace needs {supported}. "
            f"Upgrade with: pip install 'torch>={format_version(OLDEST)}'"
        )
    if parse_version(text) > NEWEST:
        return f"torch {text} is newer than meshtrace was tested with ({supported})"
    return None


@cache
def require_supported_torch() -> None:
    if warning := check_version(torch_release()):
        warnings.warn(warning, stacklevel=2)
