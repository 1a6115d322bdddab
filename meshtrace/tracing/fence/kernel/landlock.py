"""Landlock's part: no write outside the scratch folder, and no signal to a process outside."""

import contextlib
import os
from collections.abc import Iterable

from py_landlock import AccessFs, Landlock, LandlockError, Scope, get_abi_version

from meshtrace.machine.files.operations import HARMLESS_DEVICES

_READING = AccessFs.EXECUTE | AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.IOCTL_DEV
_WRITING_IN_PLACE = AccessFs.WRITE_FILE | AccessFs.TRUNCATE


def is_available() -> bool:
    with contextlib.suppress(LandlockError):
        return get_abi_version() > 0
    return False


def confine(scratch: str, also_writable: Iterable[str] = ()) -> None:
    """Confine this thread and its children. Each call adds to the limits of earlier ones."""
    rules = Landlock(strict=False).allow_all_network().allow_scope(Scope.ABSTRACT_UNIX_SOCKET)
    rules.add_path_rule("/", access=_READING)
    rules.add_path_rule(scratch, access=~AccessFs(0))
    writable = (*(f"/dev/{name}" for name in HARMLESS_DEVICES), *also_writable)
    rules.add_path_rule(*filter(os.path.exists, writable), access=_WRITING_IN_PLACE)
    rules.apply()
