"""Which torch this is, and whether we support it."""

import re
import warnings
from functools import cache

from meshtrace.errors import MeshtraceError

OLDEST, NEWEST = (2, 13), (2, 16)


def parse_version(text: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


def format_version(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def torch_version() -> tuple[int, int]:
    import torch

    return parse_version(torch.__version__)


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
    import torch

    if warning := check_version(torch.__version__):
        warnings.warn(warning, stacklevel=2)
