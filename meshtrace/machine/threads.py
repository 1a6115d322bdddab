"""Giving the calls of a script's helper threads a fixed place among those of its main thread.

On a cluster they fall anywhere. Here a helper's call waits until the main thread waits for another
thread, or has ended its step. At the end of a step, the main thread waits for its helpers.
"""

import linecache
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from itertools import islice
from types import FrameType
from typing import Any

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import in_backward
from meshtrace.machine.network.mailbox import Mailbox

_TICK = 0.002
_JOINING = ("join", "_wait_for_tstate_lock")
_WAITS_FOR_WORK = re.compile(r"[\w.]*\b_?(get|poll|select|recv|read|readline|accept|acquire)\(")
#: A main thread that takes no CPU for so long is waiting in some way that we cannot see.
_IDLE_SECONDS = 1.0
#: How long a step's end waits for a helper that has never made a call, and for one that has.
_PATIENCE, _PATIENCE_WITH_CALLS = 2.0, 20.0


class HelperThreads:
    def __init__(self, count_calls: Callable[[], int], on_race: Callable[[int], None]) -> None:
        """``on_race`` gets the index of a helper's call that the main thread could overtake."""
        self._count_calls, self._on_race = count_calls, on_race
        #: The indices of the calls that helpers have made.
        self.calls: set[int] = set()
        self.before_own_call: Callable[[], None] = lambda: None
        self._main, self._is_open = threading.main_thread(), False
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        #: The main thread's CPU time when it was last found idle.
        self._idle_at = -1.0
        self._callers: set[threading.Thread] = set()
        #: Those that work or sleep all the time, and that are no longer waited for.
        self._restless = set(threading.enumerate())
        #: For each group, a helper's call on it that the main thread has not waited for.
        self._unawaited: dict[Hashable, int] = {}

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def wait(*args: object, **kwargs: object) -> Any:
                if self._unawaited and threading.current_thread() is self._main:
                    self._unawaited.clear()
                return original(*args, **kwargs)

            return wait

        return patches.THREAD_WAITS.applied(wrap)

    def take_turn(self, group: Hashable) -> None:
        """Return when the calling thread may start a call on this group."""
        thread = threading.current_thread()
        # A thread that Python has not started runs a future's callback for the main thread.
        if thread is self._main or in_backward() or isinstance(thread, threading._DummyThread):
            self.before_own_call()
            if (index := self._unawaited.pop(group, None)) is not None:
                self._on_race(index)
            return
        self._callers.add(thread)
        self._restless.discard(thread)
        self._wait_for_main()
        self.calls.add(index := self._count_calls())
        if self._is_open:
            self._unawaited[group] = index

    def holds_up_the_rank(self) -> bool:
        """Return whether no thread can go on while the calling one waits."""
        if (thread := threading.current_thread()) is self._main:
            return True
        main = sys._current_frames()[self._main.ident or 0]
        if not _waits_for_a_thread(main) or main.f_locals.get("timeout") not in (None, -1):
            return False
        others = set(threading.enumerate()) - self._restless - {thread}
        return not _waits_for_peers(main) and all(map(_is_idle, others))

    def _wait_for_main(self) -> None:
        since, used = time.monotonic(), time.clock_gettime(self._clock)
        while not (self._is_open or used - self._idle_at < _TICK):
            main = sys._current_frames()[self._main.ident or 0]
            is_with_peers = _waits_for_peers(main)
            if _waits_for_a_thread(main) and not is_with_peers:
                return
            time.sleep(_TICK)
            if (now := time.clock_gettime(self._clock)) - used > _TICK:
                since, used = time.monotonic(), now
            elif time.monotonic() - since > (
                _PATIENCE_WITH_CALLS if is_with_peers else _IDLE_SECONDS
            ):
                self._idle_at = now

    def catch_up(self) -> None:
        """On the main thread: wait until each helper has nothing to do."""
        if threading.current_thread() is not self._main or threading.active_count() == 1:
            return
        self._is_open, start, quiet = True, time.monotonic(), 0
        # A thread that is only passing such a line looks idle too, so it takes several looks.
        while quiet < 3 and (helpers := set(threading.enumerate()) - self._restless):
            time.sleep(_TICK)
            busy = [thread for thread in helpers if not _is_idle(thread)]
            quiet, waited = 0 if busy else quiet + 1, time.monotonic() - start
            self._restless.update(
                each
                for each in busy
                if waited > (_PATIENCE_WITH_CALLS if each in self._callers else _PATIENCE)
            )
        self._is_open = False


def _is_idle(thread: threading.Thread) -> bool:
    """Return whether a thread waits for more work."""
    if (frame := sys._current_frames().get(thread.ident or 0)) is None:
        return not thread.is_alive() and thread.ident is not None
    is_waiting = _waits_for_a_thread(frame) or _waits_for_work(frame)
    return is_waiting and not _waits_for_peers(frame)


def _waits_for_a_thread(frame: FrameType) -> bool:
    """Return whether a thread's innermost frame waits for another's end, or for its signal."""
    if frame.f_code is not threading.Condition.wait.__code__:
        return frame.f_globals is vars(threading) and frame.f_code.co_name in _JOINING
    if any(each.f_code is threading.Thread.start.__code__ for each in frames.outwards(frame)):
        return False
    # A thread that has been signalled stays in this frame until it is next run.
    variables = frame.f_locals
    return variables.get("waiter") in variables["self"]._waiters


def _waits_for_work(frame: FrameType) -> bool:
    """Return whether a thread's innermost frame waits on a queue, a pipe, a socket or a lock."""
    *_, (line, last, start, end) = islice(frame.f_code.co_positions(), frame.f_lasti // 2 + 1)
    call = linecache.getline(frames.file_of(frame), line or 0)[
        start : end if line == last else None
    ]
    queues = (each for each in frame.f_locals.values() if type(each) is queue.SimpleQueue)
    return _WAITS_FOR_WORK.match(call) is not None and all(each.empty() for each in queues)


def _waits_for_peers(frame: FrameType) -> bool:
    return any(each.f_code is Mailbox.collect.__code__ for each in frames.outwards(frame))
