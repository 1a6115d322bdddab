"""Acts when the script's own code takes too long."""

import _thread
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def watchdog(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call ``action`` on another thread, unless the block has ended by then.

    A ``threading.Timer`` would be taken for one of the script's own threads.
    """
    (running := _thread.allocate_lock()).acquire()
    _thread.start_new_thread(lambda: running.acquire(timeout=seconds) or action(), ())
    try:
        yield
    finally:
        running.release()
