"""Snapshots: forks that wait as they were at one moment, and from which trials are forked."""

import _thread
import contextlib
import fcntl
import os
import random
import signal
import stat
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

#: These are taken before any patch, since a snapshot must get at the real files.
_open, _listdir = os.open, os.listdir
_DESCRIPTORS = "/dev/fd"
#: A fork has none of the rank's other threads, and may wait for one for ever.
_TICK_SECONDS, _IDLE_SECONDS, _BUSY_SECONDS = 0.1, 2.0, 0.02


class Resumed(BaseException):
    """Raised where a snapshot was made, in a process that is to go on from there."""

    def __init__(self, order: Any, reply: Callable[[object], NoReturn]) -> None:
        self.order, self.reply = order, reply


class Snapshot:
    def __init__(self) -> None:
        """Returns in the rank. It raises ``Resumed`` once for each order that ``run`` is given."""
        positions, draws = _positions_in_files(), random.getstate()
        self._line, far = Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns that a fork has no threads.
            self._pid = os.fork()
        if self._pid:
            far.close()
            return
        try:
            _let_go_of_outputs(far.fileno(), positions)
            while True:
                order, seconds = far.recv()
                far.send(_run_once(order, seconds, positions))
        except Resumed:
            random.setstate(draws)  # Python gives each fork a new seed.
            raise
        except BaseException:
            os._exit(0)

    def run(self, order: object, seconds: float) -> Any:
        """Run one trial, and return its reply. That is None if it died or took too long."""
        self._line.send((order, seconds))
        return self._line.recv()

    def close(self) -> None:
        self._line.close()
        with contextlib.suppress(OSError):  # The script may have waited for all its children.
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def when_stuck(action: Callable[[], object]) -> None:
    """Call ``action`` once this process waits for a thread that it lacks, or has long been idle."""
    used = deque([time.process_time()], maxlen=round(_IDLE_SECONDS / _TICK_SECONDS))
    main = threading.get_ident()

    def watch() -> None:
        # A timer's signals would interrupt system calls that wait for the gatekeeper.
        while True:
            time.sleep(_TICK_SECONDS)
            used.append(time.process_time())
            is_waiting = sys._current_frames()[main].f_code is threading.Condition.wait.__code__
            is_idle = len(used) == used.maxlen and used[-1] - used[0] < _BUSY_SECONDS
            if is_idle or (is_waiting and threading.active_count() == 1):
                signal.pthread_kill(main, signal.SIGALRM)
                return

    signal.signal(signal.SIGALRM, lambda *_: action())
    _thread.start_new_thread(watch, ())  # `threading` neither counts nor wraps this one.


def _descriptors() -> list[tuple[int, int]]:
    found = []
    for number in map(int, _listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):
            found.append((number, os.fstat(number).st_mode))
    return found


def _positions_in_files() -> dict[int, int]:
    """Return the position in each file that is open for reading.

    A fork shares these with the rank.
    """
    return {
        number: os.lseek(number, 0, os.SEEK_CUR)
        for number, mode in _descriptors()
        if stat.S_ISREG(mode) and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    }


def _let_go_of_outputs(keep: int, inputs: dict[int, int]) -> None:
    nothing = _open(os.devnull, os.O_RDWR)
    for number, mode in _descriptors():
        if number not in (keep, nothing, *inputs) and not (
            stat.S_ISDIR(mode) or _is_device(number, mode)
        ):
            os.dup2(nothing, number)


def _is_device(number: int, mode: int) -> bool:
    return stat.S_ISCHR(mode) and not os.isatty(number)


def _run_once(order: object, seconds: float, positions: dict[int, int]) -> object:
    ours, theirs = Pipe(duplex=False)
    if pid := os.fork():
        theirs.close()
        try:
            return ours.recv() if ours.poll(seconds) else None
        except EOFError:
            return None
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    for number, position in positions.items():
        os.dup2(again := _open(f"{_DESCRIPTORS}/{number}", os.O_RDONLY), number)
        os.close(again)
        os.lseek(number, position, os.SEEK_SET)
    raise Resumed(order, _replying(theirs))


def _replying(line: Connection) -> Callable[[object], NoReturn]:
    def reply(value: object) -> NoReturn:
        line.send(value)
        os._exit(0)

    return reply
