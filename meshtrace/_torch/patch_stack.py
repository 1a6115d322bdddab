"""Replacing an attribute or a table's entry in a way that can be undone in any order.

Several replacements of one place lie on top of each other. To take out one from the middle, those
above it are taken off too, and are then made again on top of what is left.
"""

import ctypes
import gc
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

#: Gets the value that it replaces, or None if there is none, and returns the new one.
Wrap = Callable[[Any], Any]
#: Stands for an attribute that an object does not hold itself, or a key that a table lacks.
ABSENT = object()
#: The flag of a class written in C, for which ``setattr`` raises.
_IMMUTABLE = 1 << 8


@dataclass(eq=False)
class _Layer:
    make: Callable[[], object]
    #: The module and the name, if it replaces an attribute of a module.
    global_name: tuple[ModuleType, str] | None = None
    beneath: object = ABSENT


_lock = threading.RLock()
_stacks: dict[tuple[int, Hashable], list[_Layer]] = {}


@contextmanager
def _layered(
    place: tuple[int, Hashable],
    read: Callable[[], object],
    write: Callable[[object], None],
    layer: _Layer,
) -> Iterator[None]:
    def push(each: _Layer) -> None:
        each.beneath = read()
        write(each.make())
        _stacks.setdefault(place, []).append(each)

    with _lock:
        push(layer)
    try:
        yield
    finally:
        with _lock:
            stack = _stacks.pop(place)
            position = stack.index(layer)
            if position:
                _stacks[place] = stack[:position]
            write(layer.beneath)
            for above in stack[position + 1 :]:
                push(above)


def wrapped_attribute(owner: object, name: str, wrap: Wrap) -> AbstractContextManager[None]:
    """Inside the block, the attribute is what ``wrap`` makes of it."""

    def read() -> object:
        return vars(owner).get(name, ABSENT)

    def write(value: object) -> None:
        if value is ABSENT:
            delattr(owner, name)
        elif isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:
            gc.get_referents(vars(owner))[0][name] = value
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        else:
            setattr(owner, name, value)

    def make() -> object:
        value = wrap(getattr(owner, name, None))
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        return staticmethod(value) if is_static else value

    global_name = (owner, name) if isinstance(owner, ModuleType) else None
    return _layered((id(owner), name), read, write, _Layer(make, global_name))


def patched_functions() -> list[tuple[object, object]]:
    """Return each function or class of a module that is now replaced, with its replacement."""
    lowest = (stack[0] for stack in _stacks.values())
    return [
        (layer.beneath, vars(layer.global_name[0])[layer.global_name[1]])
        for layer in lowest
        if layer.global_name and callable(layer.beneath)
    ]


def replaced_entry(
    table: MutableMapping[Any, Any], key: Hashable, value: object
) -> AbstractContextManager[None]:
    """Inside the block, ``table[key]`` is ``value``, or is gone if that is ``ABSENT``."""

    def write(entry: object) -> None:
        if entry is ABSENT:
            table.pop(key, None)
        else:
            table[key] = entry

    return _layered((id(table), key), partial(table.get, key, ABSENT), write, _Layer(lambda: value))


def standing_for(cls: type, make: Callable[..., object]) -> type:
    """Return a class that passes for ``cls`` in ``isinstance`` and as a base, and is made by
    ``make``.
    """

    class Passing(type(cls)):  # type: ignore[misc]
        def __call__(self, *args: object, **kwargs: object) -> object:
            return (make if self is stand_in else super().__call__)(*args, **kwargs)

        def __instancecheck__(self, value: object) -> bool:
            return isinstance(value, cls) if self is stand_in else super().__instancecheck__(value)

    stand_in = Passing(cls.__name__, (cls,), {"__module__": cls.__module__})
    return stand_in
