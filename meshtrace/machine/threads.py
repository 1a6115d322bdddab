"""Giving the calls of a script's helper threads a fixed place among those of its main thread.

On a cluster they fall anywhere. Here a helper's call waits until the main thread waits for another
thread, or has ended its step. At the end of a step, the main thread waits for its helpers.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from meshtrace._torch import frames, patches
from meshtrace._torch.dispatch import in_backward
from meshtrace.machine.thread_states import (
    is_idle,
    is_in_a_call,
    is_plumbing,
    sleeps,
    waits_for_a_thread,
    waits_for_peers,
)

_TICK = 0.002
#: With these results, a look at another thread has not found it done.
_NOT_YET = {"is_set": False, "done": False, "is_alive": True}
#: A main thread that takes so little CPU for so long is waiting in some way that we cannot see.
_IDLE_SHARE, _IDLE_SECONDS = 0.1, 1.0
#: How long the main thread waits for a helper that has never made a call, and for one that has.
_PATIENCE, _PATIENCE_WITH_CALLS = 2.0, 20.0


class HelperThreads:
    def __init__(
        self, count_calls: Callable[[], int], on_race: Callable[[int, str | None], None]
    ) -> None:
        """``on_race`` gets the index of a helper's call that another call could overtake.

        It also gets the main thread's line.
        """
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
        #: Those that wait for their turn, each with the name of its call's group.
        self._held: dict[threading.Thread, str] = {}
        #: Those of them whose call another could overtake, each with the main thread's line.
        self._racing: dict[threading.Thread, str | None] = {}
        #: At a step's end: those that have made a call, and those that have gone to sleep since.
        self._served: set[threading.Thread] = set()
        self._asleep: set[threading.Thread] = set()
        #: For each group, a helper's call on it that the main thread has not waited for.
        self._unawaited: dict[str, int] = {}
        self._races: dict[int, str | None] = {}

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def wait(*args: object, **kwargs: object) -> Any:
                result = original(*args, **kwargs)
                is_done = _NOT_YET.get(original.__name__, 0j) is not result
                is_main = self._unawaited and threading.current_thread() is self._main
                if is_main and is_done and not is_plumbing(sys._getframe()):
                    self._unawaited.clear()
                return result

            return wait

        return patches.THREAD_WAITS.applied(wrap)

    def take_turn(self, group: str) -> None:
        """Return when the calling thread may start a call on the group of this name."""
        thread = threading.current_thread()
        # A thread that Python has not started runs a future's callback for the main thread.
        if thread is self._main or in_backward() or isinstance(thread, threading._DummyThread):
            self.before_own_call()
            self._idle_at = -1.0
            self._let_others_arrive()
            self._note_races(group, frames.own_line)
            if (index := self._unawaited.pop(group, None)) is not None:
                self._races[index] = frames.own_line()
            return
        self._callers.add(thread)
        self._restless.discard(thread)
        self._held[thread] = group
        self._wait_for_main()
        # Of several helpers, the one whose group has the first name goes first, on every rank.
        self._let_others_arrive()
        while any(each < group for each in self._due()):
            time.sleep(_TICK)
            self._let_others_arrive()
        del self._held[thread]
        self._note_races(group, self._line_of_main)
        self._served.add(thread)
        self.calls.add(index := self._count_calls())
        if thread in self._racing:
            self._races[index] = self._racing.pop(thread)
        if self._is_open:
            self._unawaited[group] = index

    def _due(self) -> list[str]:
        return [group for each, group in list(self._held.items()) if each not in self._asleep]

    def _note_races(self, group: str, line: Callable[[], str | None]) -> None:
        self._racing |= {each: line() for each, own in list(self._held.items()) if own == group}

    def _line_of_main(self) -> str | None:
        stack = frames.outwards(sys._current_frames()[self._main.ident or 0])
        own = (each for each in stack if frames.is_own_file(frames.file_of(each)))
        return next((frames.source_name(frames.file_of(f), f.f_lineno) for f in own), None)

    def _let_others_arrive(self) -> None:
        """Wait until each other helper waits, so that it does not matter how fast they are."""
        start, own = time.monotonic(), threading.current_thread()
        while threading.active_count() > 1:
            others = set(threading.enumerate()) - self._restless - self._asleep - {own}
            busy = [t for t in others if not (t in self._held or is_idle(t) or is_in_a_call(t))]
            if not busy or time.monotonic() - start > _PATIENCE:
                self._restless.update(busy)
                return
            time.sleep(_TICK)

    def holds_up_the_rank(self) -> bool:
        """Return whether no thread can go on while the calling one waits."""
        if (thread := threading.current_thread()) is self._main:
            return True
        main = sys._current_frames()[self._main.ident or 0]
        if not waits_for_a_thread(main) or main.f_locals.get("timeout") not in (None, -1):
            return False
        others = set(threading.enumerate()) - self._restless - {thread}
        return not waits_for_peers(main) and all(map(is_idle, others))

    def _wait_for_main(self) -> None:
        thread, start = threading.current_thread(), time.monotonic()
        since, used = start, time.clock_gettime(self._clock)
        while not self._is_open or thread in self._asleep:
            main, now = sys._current_frames()[self._main.ident or 0], time.monotonic()
            is_with_peers, cpu = waits_for_peers(main), time.clock_gettime(self._clock)
            if cpu - self._idle_at < _IDLE_SHARE or (
                waits_for_a_thread(main) and not is_with_peers
            ):
                return
            if cpu - used > _IDLE_SHARE * _IDLE_SECONDS and not _only_polls(main, now - start):
                since, used = now, cpu
            elif now - since > (_PATIENCE_WITH_CALLS if is_with_peers else _IDLE_SECONDS):
                self._idle_at = cpu
            time.sleep(_TICK)

    def catch_up_with_callers(self) -> None:
        """Catch up only if a helper has ever made a call, since it takes a few milliseconds."""
        if self._callers:
            self.catch_up()

    def catch_up(self) -> None:
        """On the main thread: wait until each helper has nothing to do.

        One that sleeps after a call, as a heartbeat does, makes its next call a step later.
        """
        if threading.current_thread() is not self._main:
            return
        self._served.clear()
        self._is_open, start, quiet = True, time.monotonic(), 0
        # A thread that is only passing such a line looks idle too, so it takes several looks.
        while quiet < 3 and (helpers := set(threading.enumerate()) - self._restless):
            time.sleep(_TICK)
            self._asleep.update(each for each in list(self._served) if sleeps(each))
            busy = [thread for thread in helpers - self._asleep if not is_idle(thread)]
            quiet, waited = 0 if busy else quiet + 1, time.monotonic() - start
            self._restless.update(
                each
                for each in busy
                if waited > (_PATIENCE_WITH_CALLS if each in self._callers else _PATIENCE)
            )
        self._is_open, self._idle_at = False, -1.0
        self._asleep.clear()
        while self._races:
            self._on_race(*self._races.popitem())


def _only_polls(main: FrameType, seconds: float) -> bool:
    """Return whether the main thread seems to spin in a loop of the user's, and has for long."""
    return seconds > _PATIENCE_WITH_CALLS and frames.is_user_file(frames.file_of(main))
