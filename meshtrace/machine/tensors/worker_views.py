"""What a worker that reads a stream sees of the process, where a fork would let it differ."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CellType, ModuleType, SimpleNamespace
from typing import Any

import torch

from meshtrace._torch import frames
from meshtrace._torch.generators import GENERATORS
from meshtrace._torch.patch_stack import ABSENT
from meshtrace.machine.tensors.stream_copies import MAX_ITEMS, Copies


class View:
    """It has a copy of the stream and of global generators, and what ``worker_init_fn`` sets."""

    def __init__(self, stream: object) -> None:
        self._copies = Copies()
        self.stream = self._copies.of(stream)
        #: A dict, a class or a cell, a key in it, and the value that is not in force just now.
        self._others: list[tuple[Any, object, object]] = [
            (scope, name, self._copies.of(value))
            for scope in _own_scopes()
            for name, value in list(scope.items())
            if type(value) in (*GENERATORS, torch.Generator)
        ]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """A bound method or a global leads to the rank's stream, so that acts as the copy too."""
        ranks = [(original, vars(original)) for original, _ in self._copies.objects]
        for original, own in self._copies.objects:
            object.__setattr__(original, "__dict__", vars(own))
        self._swap()
        try:
            yield
        finally:
            self._swap()
            for original, attributes in ranks:
                object.__setattr__(original, "__dict__", attributes)

    def initialize(self, worker_init_fn: Callable[[int], object], number: int) -> None:
        """Call it while the view is in force."""
        before = [(owner, dict(_members(owner))) for owner in _owners(worker_init_fn)]
        worker_init_fn(number)
        known = {(id(owner), key) for owner, key, _ in self._others}
        for owner, old in before:
            new = _members(owner)
            self._others += (
                (owner, key, old.get(key, ABSENT))
                for key in old.keys() | new.keys()
                if old.get(key, ABSENT) is not new.get(key, ABSENT)
                if (id(owner), key) not in known
                if type(new.get(key)) is not ModuleType  # No import would bring it back.
            )

    def _swap(self) -> None:
        for position, (owner, key, value) in enumerate(self._others):
            self._others[position] = (owner, key, _members(owner).get(key, ABSENT))
            _put(owner, key, value)


def _own_scopes() -> list[dict[str, Any]]:
    scopes = (vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType)
    return [each for each in scopes if (file := each.get("__file__")) and frames.is_own_file(file)]


def _owners(function: object) -> list[Any]:
    """Return the environment, the user's globals and a function's cells, and what those hold."""
    scopes = [*_own_scopes(), *(getattr(function, "__closure__", None) or ())]
    found = [vars(os.environ)["_data"], *scopes]
    for value in (each for scope in scopes for each in list(_members(scope).values())):
        kind = type(value)
        if issubclass(kind, type):
            found += [value] if frames.is_own_class(value) else []
        elif kind is dict and len(value) <= MAX_ITEMS:
            found.append(value)
        elif kind in (Namespace, SimpleNamespace) or frames.is_own_class(kind):
            found += [vars(value)] if kind.__dictoffset__ else []
    return list({id(each): each for each in found}.values())


def _members(owner: Any) -> Mapping[Any, Any]:
    if type(owner) is CellType:
        with suppress(ValueError):  # It may be empty.
            return {"cell_contents": owner.cell_contents}
        return {}
    return vars(owner) if isinstance(owner, type) else owner


def _put(owner: Any, key: Any, value: object) -> None:
    is_a_dict = isinstance(owner, dict)
    if value is not ABSENT:
        (dict.__setitem__ if is_a_dict else setattr)(owner, key, value)
    elif key in _members(owner):
        (dict.__delitem__ if is_a_dict else delattr)(owner, key)
