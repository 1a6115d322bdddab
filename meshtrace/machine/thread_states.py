"""What another thread is doing, as far as its stack shows."""

import linecache
import queue
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import FrameType

from meshtrace._torch import frames
from meshtrace.machine.network.mailbox import Mailbox

_JOINING = ("join", "_wait_for_tstate_lock")
_WAITS_FOR_WORK = re.compile(r"[\w.]*\b_?(get|poll|select|recv|read|readline|accept|acquire)\(")
_SLEEPS = re.compile(r"[\w.]*\bsleep\(")


def is_plumbing(frame: FrameType) -> bool:
    """Return whether a wait is ours, or only part of starting a thread's work."""
    start, submit = threading.Thread.start.__code__, ThreadPoolExecutor.submit.__code__
    return any(
        each.f_code in (start, submit, Mailbox.collect.__code__)
        for each in islice(frames.outwards(frame), 6)
    )


def sleeps(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    is_users = frame is not None and frames.is_user_file(frames.file_of(frame))
    return frame is not None and is_users and _SLEEPS.match(_running_call(frame)) is not None


def is_in_a_call(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and waits_for_peers(frame)


def is_idle(thread: threading.Thread) -> bool:
    """Return whether a thread waits for more work."""
    if (frame := sys._current_frames().get(thread.ident or 0)) is None:
        return not thread.is_alive() and thread.ident is not None
    is_waiting = waits_for_a_thread(frame) or waits_for_work(frame)
    return is_waiting and not waits_for_peers(frame)


def waits_for_a_thread(frame: FrameType) -> bool:
    """Return whether a thread's innermost frame waits for another's end, or for its signal."""
    if frame.f_code is not threading.Condition.wait.__code__:
        return frame.f_globals is vars(threading) and frame.f_code.co_name in _JOINING
    if any(each.f_code is threading.Thread.start.__code__ for each in frames.outwards(frame)):
        return False
    # A thread that has been signalled stays in this frame until it is next run.
    variables = frame.f_locals
    return variables.get("waiter") in variables["self"]._waiters


def waits_for_work(frame: FrameType) -> bool:
    """Return whether a thread's innermost frame waits on a queue, a pipe, a socket or a lock."""
    queues = (each for each in frame.f_locals.values() if type(each) is queue.SimpleQueue)
    return bool(_WAITS_FOR_WORK.match(_running_call(frame))) and all(q.empty() for q in queues)


def _running_call(frame: FrameType) -> str:
    *_, (line, last, start, end) = islice(frame.f_code.co_positions(), frame.f_lasti // 2 + 1)
    return linecache.getline(frames.file_of(frame), line or 0)[
        start : end if line == last else None
    ]


def waits_for_peers(frame: FrameType) -> bool:
    return any(each.f_code is Mailbox.collect.__code__ for each in frames.outwards(frame))
