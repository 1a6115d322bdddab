"""Hearing of each clock and each random number that the user's code reads, in Python or NumPy."""

import datetime
import pickle
import pkgutil
import random
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import numpy
import torch

from meshtrace._torch import frames, patches
from meshtrace._torch.compiler import never_compile_at_all, remember_random_functions
from meshtrace._torch.generators import GENERATORS
from meshtrace._torch.patching import together
from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.branches.other_values import CANDIDATES, ClockValue, DrawnValue, Value

#: It gets the frame that asks, the value and, for a random number, a hash of its generator's state.
#: It returns the value that the frame is to get.
Reader = Callable[[FrameType, Value, int | None], Any]
Function = Callable[..., Any]
#: A line is heard so many times in a step. One that makes up a data set may run millions.
_MAX_VISITS = 64
#: A longer list is data. One draw may take long, as from a million weights.
_MAX_ITEMS, _MAX_SECONDS = 8, 2.0


class _Heard:
    """Stands for a function. Like a builtin, it does not become a method in a class's body."""

    def __init__(self, original: Function, call: Function) -> None:
        self.__wrapped__, self._call = original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._call(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        """A builtin is pickled by its name, under which it can no longer be found."""
        owner, name = getattr(self.__wrapped__, "__self__", None), self.__wrapped__.__name__
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)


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
        generator = getattr(original, "__self__", None) or _generator_of(args)
        samples = partial(_samples, generator, partial(original, *args, **kwargs))
        return read(frame, DrawnValue(value, samples), _hash_of(generator))

    def method(call: Function, original: Function) -> Function:
        def heard(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(owner, *args, **kwargs)
            return call(original, owner, *args, **kwargs)

        never_compile_at_all(heard.__code__)
        return heard

    def now(original: Function) -> Any:
        unbound = vars(datetime.datetime)[original.__name__]
        return classmethod(method(clock, lambda cls, *a, **k: unbound(cls, *a, **k)))

    remember_random_functions()
    never_compile_at_all(_Heard.__call__.__code__)
    return together(
        patches.CLOCKS.applied(partial(_Heard, call=clock)),
        patches.DATES.applied(now),
        patches.RANDOM_FUNCTIONS.applied(partial(_Heard, call=draw)),
        patches.RANDOM_METHODS.applied(partial(method, draw)),
    )


def _shifted(now: Any, seconds: float) -> Any:
    if isinstance(now, datetime.datetime):
        return now + datetime.timedelta(seconds=seconds)
    return now + (int(seconds * 1e9) if type(now) is int else seconds)


def _generator_of(args: Any) -> Any:
    """Return a method's generator, or else the one behind NumPy's functions."""
    return args[0] if args and isinstance(args[0], GENERATORS) else numpy.random.mtrand._rand


def _state_of(generator: Any) -> tuple[Any, Callable[[Any], object]]:
    """Return a generator's state, and its setter. ``SystemRandom`` has a new state each time."""
    if isinstance(generator, random.SystemRandom):
        return generator.getrandbits(64), bool
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator), partial(random.Random.setstate, generator)
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state, partial(setattr, generator.bit_generator, "state")
    return generator.get_state(), generator.set_state


def _hash_of(generator: Any) -> int:
    state = _state_of(generator)[0]
    if isinstance(generator, random.Random):
        return hash(state if isinstance(state, int) else state[1])
    return zlib.crc32(pickle.dumps(state))


def _samples(generator: Any, draw: Callable[[], Any]) -> list[Any]:
    """Draw many times, and leave the generator as it was."""
    state, restore = _state_of(generator)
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
