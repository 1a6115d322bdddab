"""Finds the objects that the running script holds, by the names that it uses."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from meshtrace._torch import frames
from meshtrace.capture.sites import clean_name

#: How deep it looks into objects, and how many members one may have.
_DEPTH, _MEMBERS = 3, 256


class Variable(NamedTuple):
    name: str
    value: Any
    #: The objects that the name leads through.
    owners: tuple[Any, ...] = ()


def variables(
    more: Iterable[Variable] = (), running: Sequence[FrameType] = ()
) -> Iterator[Variable]:
    """Yield each once, under its shortest name, such as ``self.ema.shadow``.

    What only ``more`` leads to comes last. The ``running`` frames are by default the user's own.
    """
    own = running or [
        each for each in frames.outwards() if frames.is_own_file(frames.file_of(each))
    ]
    scopes = (each for frame in own for each in (frames.variables_of(frame), frame.f_globals))
    named, seen = (
        (Variable(*item) for each in scopes for item in each.items()),
        dict[int, Variable](),
    )
    yield from _inside([each for each in named if not each.name.startswith("__")], seen)
    yield from _inside([seen.get(id(each.value), each) for each in more], seen)


def _inside(found: list[Variable], seen: dict[int, Variable]) -> Iterator[Variable]:
    entered = set[int]()
    for _ in range(_DEPTH):
        level, found = found, []
        for variable in (each for each in level if id(each.value) not in entered):
            name, value, owners = variable
            entered.add(id(value))
            is_dict = issubclass(type(value), dict)
            if id(value) not in seen:
                yield seen.setdefault(id(value), variable)
            members = value if is_dict else attributes(value)
            if issubclass(type(value), nn.Module) and "_buffers" in members:
                members = {**members["_buffers"], **members}  # type: ignore[dict-item]
            if dict.__len__(members) <= _MEMBERS:
                found += (
                    Variable(
                        f"{name}[{key!r}]" if is_dict else f"{name}.{key}", each, (*owners, value)
                    )
                    for key, each in list(dict.items(members))
                    if type(key) is str
                )


def own_objects(is_own: Callable[[type], bool] = frames.is_own_class) -> list[object]:
    """Return all objects of the user's own classes. It takes a tenth of a second."""
    living = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, living)}  # A class need not be hashable.
    own = {number for number, kind in kinds.items() if is_own(kind)}
    return [each for each in living if id(type(each)) in own]


def under_their_classes(objects: Iterable[object]) -> list[Variable]:
    """Name objects that no variable need lead to, such as callbacks."""
    return [Variable(type(each).__name__, each) for each in objects]


def names_of(tensors: Iterable[object]) -> dict[int, str]:
    """Return by their ids what the script calls these tensors, as far as it has names for them.

    A module or a list comes before a plain variable, which may be only a loop's.
    """
    found, wanted = list(variables()), set(map(id, tensors))
    in_modules = (
        (clean_name(path), each)
        for name, value, _ in found
        if issubclass(type(value), nn.Module) and "_parameters" in vars(value)
        for path, each in value.named_parameters(name)
    )
    in_lists = (
        (f"{name}[{place}]", each)
        for name, value, _ in found
        if type(value) in (list, tuple) and value and id(value[0]) in wanted
        for place, each in enumerate(value)
    )
    named = [*in_modules, *in_lists, *(each[:2] for each in found)]
    return {id(each): name for name, each in reversed(named) if id(each) in wanted}


def attributes(value: object) -> dict[str, object]:
    """Return those of an object of the user's or of a package, without running any of its code."""
    with suppress(AttributeError):
        if frames.is_user_class(type(value)):
            found = object.__getattribute__(value, "__dict__")
            return found if type(found) is dict else {}
    return {}
