"""Runs a loop that needs no torch, and cuts it short as ``estimate`` does."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

from meshtrace.capture.events import Updated
from meshtrace.loop_checks.ahead.observer import LoopLength
from meshtrace.loop_checks.memory import catching_up
from meshtrace.tracing.later.leaving import Leaving, places_here


def run_and_cut(path, cut):
    """Return the script's variables at its end, and its lag."""
    steps, stream = SimpleNamespace(done=0), Mock()
    rank = SimpleNamespace(stream=stream, steps=steps, last_step=cut)
    length = LoopLength(rank)
    rank.capture, stream.emit = SimpleNamespace(observer=lambda kind: length), length.on_raised
    observer = catching_up.CatchingUp(rank)
    leaving = Leaving(observer.on_cut)
    leaving.last_steps = 2
    library = SimpleNamespace(global_step=0)

    def update(*_):
        steps.done = library.global_step = sum((steps.done, 1))
        if steps.done >= cut:
            leaving.leave(steps.done, places_here(), places_here())
        length.on_update(Updated(steps.done))
        observer.on_update(Updated(steps.done))

    given = {"update": partial(update), "trainer": library, "work": Mock(return_value=0.5)}
    # On this thread the test's own loops would be cut too.
    with ThreadPoolExecutor(1) as pool, patch.object(catching_up, "own_objects", lambda _: ()):
        return pool.submit(runpy.run_path, str(path), given).result(), observer.report()
