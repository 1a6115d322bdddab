"""Reads and changes the integers that the running script holds."""

from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace.capture.variables import attributes, variables
from meshtrace.loop_checks.ahead.sources import is_read_class, running_frames

#: A larger dict holds data.
_MAX_MEMBERS = 256


class Tally(NamedTuple):
    #: It tells the same variable at two moments.
    key: Hashable
    #: That of a variable or an attribute, or a key in quotes.
    name: str
    value: int
    set: Callable[[int], None]


def tallies() -> list[Tally]:
    """They hold the script's frames, and so must not outlive the step."""
    return list({each.key: each for each in _tallies()}.values())


def _tallies() -> Iterator[Tally]:
    for frame in (running := running_frames()):
        yield from _in_a_dict(frame.f_globals, str)
        own = frames.variables_of(frame)
        for name, value in own.items() if own is not frame.f_globals else ():
            if type(value) is int:
                setter = partial(frames.set_variable, frame, name)
                yield Tally((frame.f_code, name), name, value, setter)
    for _, value, _ in variables(running=running):
        if type(value) is dict:
            yield from _in_a_dict(value, repr) if len(value) <= _MAX_MEMBERS else ()
        elif type(value) in (Namespace, SimpleNamespace):
            yield from _in_a_dict(vars(value), str)
        elif (own := attributes(value)) and is_read_class(type(value)):
            yield from _in_a_dict(own, str)


def _in_a_dict(members: dict[str, Any], named: Callable[[str], str]) -> Iterator[Tally]:
    for key, value in list(members.items()):
        if type(key) is str and type(value) is int:
            yield Tally((id(members), key), named(key), value, partial(members.__setitem__, key))
