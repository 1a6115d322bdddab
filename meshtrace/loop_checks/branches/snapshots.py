"""Snapshots: forks that wait as they were at one moment, and from which trials are forked."""

import _thread
import contextlib
import fcntl
import os
import random
import signal
import socket
import stat
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn, cast

#: These are taken before any patch, since a snapshot must get at the real files.
_open, _listdir = os.open, os.listdir
_DESCRIPTORS = "/dev/fd"
_PID_BYTES = 16
#: A fork has none of the rank's other threads, and may wait for one for ever.
_TICK_SECONDS, _IDLE_SECONDS, _BUSY_SECONDS = 0.1, 2.0, 0.02


class Resumed(BaseException):
    """Raised where a snapshot was made, in a process that is to go on from there."""

    def __init__(self, order: Any, reply: Callable[[object], NoReturn]) -> None:
        self.order, self.reply = order, reply


class Snapshot:
    def __init__(self) -> None:
        """Returns in the rank. It raises ``Resumed`` once for each trial that is started."""
        positions, draws = _positions_in_files(), random.getstate()
        self._control, far = socket.socketpair()
        for end in (self._control, far):
            end.setblocking(True)  # The script may have set a default timeout.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns that a fork has no threads.
            self._pid = os.fork()
        if self._pid:
            far.close()
            return
        try:
            _let_go_of_outputs(far.fileno(), positions)
            _fork_trials(far, positions)
        except Resumed:
            random.setstate(draws)  # Python gives each fork a new seed.
            raise
        except BaseException:
            os._exit(0)

    def fork_trial(self, line: Connection) -> int:
        """Start a process that reads its order from this line, and return its id."""
        socket.send_fds(self._control, [b"t"], [line.fileno()])
        return int(self._control.recv(_PID_BYTES))

    def close(self) -> None:
        self._control.close()
        with contextlib.suppress(OSError):  # The script may have waited for all its children.
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


class Trial(NamedTuple):
    snapshot: Snapshot
    order: object
    seconds: float


class _Running(NamedTuple):
    number: int
    pid: int
    deadline: float


def run_trials(trials: Sequence[Trial], at_once: int = 1) -> list[Any]:
    """Return the trials' replies. One that has died or taken too long has the reply None."""
    replies: list[Any] = [None] * len(trials)
    waiting, running = deque(enumerate(trials)), dict[Any, _Running]()
    while waiting or running:
        while waiting and len(running) < at_once:
            number, trial = waiting.popleft()
            line, far = Pipe()
            with far:
                pid = trial.snapshot.fork_trial(far)
            running[line] = _Running(number, pid, time.monotonic() + trial.seconds)
            with contextlib.suppress(ConnectionError):
                line.send(trial.order)
        first = min(running, key=lambda line: running[line].deadline)
        ready = wait(list(running), running[first].deadline - time.monotonic())
        for line in cast(list[Connection], ready or [first]):
            ended = running.pop(line)
            with line, contextlib.suppress(EOFError, ConnectionError):
                replies[ended.number] = line.recv() if ready else None
            with contextlib.suppress(ProcessLookupError):
                os.kill(ended.pid, signal.SIGKILL)
    return replies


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


def _fork_trials(control: socket.socket, positions: dict[int, int]) -> NoReturn:
    """Fork for each line that the rank sends. No fork is waited for, so its id stays its own."""
    while True:
        _, (descriptor,), _, _ = socket.recv_fds(control, 1, 1)
        line = Connection(descriptor)
        if not (pid := os.fork()):
            break
        line.close()
        control.sendall(b"%d" % pid)
    control.close()
    for number, position in positions.items():
        os.dup2(again := _open(f"{_DESCRIPTORS}/{number}", os.O_RDONLY), number)
        os.close(again)
        os.lseek(number, position, os.SEEK_SET)
    raise Resumed(line.recv(), _replying(line))


def _replying(line: Connection) -> Callable[[object], NoReturn]:
    def reply(value: object) -> NoReturn:
        line.send(value)
        os._exit(0)

    return reply
