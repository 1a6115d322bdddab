"""Keeps the main thread still, while a helper thread borrows what the whole process shares."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from meshtrace._torch import frames
from meshtrace._torch.compiler import never_compile_at_all

#: How long a helper waits for a good place, and how long the main thread waits for an idle helper.
_PATIENCE = 1.0
_POLL = 0.001
_WAITING = ("threading", "queue")


class _Gate:
    """Python tests its truth on the main thread, as a pending call.

    A signal would do the same, but would interrupt the system calls that the fence is answering.
    """

    def __init__(self) -> None:
        self.lock, self.is_ahead = threading.RLock(), False

    def __bool__(self) -> bool:
        # A helper that uses no time is waiting for a lock that this thread holds.
        used = -_PATIENCE
        while time.process_time() > used + _PATIENCE / 20:
            used = time.process_time()
            if self.lock.acquire(timeout=_PATIENCE):
                self.is_ahead = False
                self.lock.release()
                return False
        self.is_ahead = False
        return False


never_compile_at_all(_Gate.__bool__.__code__)
_GATE = _Gate()
os.register_at_fork(after_in_child=_GATE.__init__)  # type: ignore[misc]


@contextmanager
def main_thread_paused() -> Iterator[None]:
    """Inside the block, the main thread runs no Python, unless it is the caller."""
    if threading.current_thread() is threading.main_thread():
        yield
        return
    with _GATE.lock:
        end = time.monotonic() + _PATIENCE
        while not (_GATE.is_ahead or _is_at_a_good_place() or time.monotonic() > end):
            time.sleep(_POLL)
        if not _GATE.is_ahead:
            api = ctypes.pythonapi
            _GATE.is_ahead = not api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_GATE))
            time.sleep(_POLL)  # The main thread may run a few more instructions.
        yield


def _is_at_a_good_place() -> bool:
    """Inside an op, the main thread may hold a lock that the helper's ops need."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return frames.is_user_file(frames.file_of(frame)) or frame.f_globals.get("__name__") in _WAITING
