"""Hearing of each clock and each random number that the user's code reads, in Python or NumPy."""

import datetime
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any

import numpy
import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.generators import generator_of, hash_of, state_of
from meshtrace._torch.hearing import Function, heard_function, heard_method
from meshtrace._torch.patching import together
from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.branches.other_values import CANDIDATES, ClockValue, DrawnValue, Value

#: It gets the frame that asks, the value and, for a random number, a hash of its generator's state.
#: It returns the value that the frame is to get.
Reader = Callable[[FrameType, Value, int | None], Any]
#: A line is heard so many times in a step. One that makes up a data set may run millions.
_MAX_VISITS = 64
#: A longer list is data. One draw may take long, as from a million weights.
_MAX_ITEMS, _MAX_SECONDS = 8, 2.0


def hearing_chance(read: Reader, step: Callable[[], int]) -> AbstractContextManager[None]:
    visits: Counter[tuple[int, int, int]] = Counter()

    def asker() -> FrameType | None:
        frame = sys._getframe(3)
        # A trial has no other threads, and must hear the same reads as the rank.
        if not (Steps.is_on_main_thread() and frames.is_user_file(frame.f_code.co_filename)):
            return None
        visits[place := (id(frame.f_code), frame.f_lineno, step())] += 1
        return frame if visits[place] <= _MAX_VISITS else None

    def clock(original: Function, *args: Any, **kwargs: Any) -> Any:
        now = original(*args, **kwargs)
        if (frame := asker()) is None:
            return now
        return read(frame, ClockValue(now, partial(_shifted, now)), None)

    def draw(original: Function, *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        is_many = isinstance(value, list) and len(value) > _MAX_ITEMS
        if is_many or isinstance(value, numpy.ndarray | torch.Tensor) or not (frame := asker()):
            return value
        generator = generator_of(original, args)
        samples = partial(_samples, generator, partial(original, *args, **kwargs))
        return read(frame, DrawnValue(value, samples), hash_of(generator))

    def now(original: Function) -> Any:
        unbound = vars(datetime.datetime)[original.__name__]
        return classmethod(heard_method(clock, lambda cls, *a, **k: unbound(cls, *a, **k)))

    return together(
        patches.CLOCKS.applied(partial(heard_function, clock)),
        patches.DATES.applied(now),
        patches.RANDOM_FUNCTIONS.applied(partial(heard_function, draw)),
        patches.RANDOM_METHODS.applied(partial(heard_method, draw)),
    )


def _shifted(now: Any, seconds: float) -> Any:
    if isinstance(now, datetime.datetime):
        return now + datetime.timedelta(seconds=seconds)
    return now + (int(seconds * 1e9) if type(now) is int else seconds)


def _samples(generator: Any, draw: Callable[[], Any]) -> list[Any]:
    """Draw many times, and leave the generator as it was."""
    state, restore = state_of(generator)
    drawn, end = [draw()], time.process_time() + _MAX_SECONDS
    while len(drawn) < CANDIDATES:
        drawn.append(draw() if time.process_time() < end else drawn[-1])
    restore(state)
    are_numbers = all(isinstance(each, int | float | numpy.number) for each in drawn)
    return sorted(drawn, key=None if are_numbers else _order_of)


def _order_of(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_order_of, value))
    return str(value if isinstance(value, str | int | float) else id(value))
