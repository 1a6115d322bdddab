"""What a model's Python reads besides its arguments, so that a call is replayed only while all of
that is as it was.

A call is watched to learn the names that its code uses. Each attribute, key and global of such a
name is then guarded, as far as it can be reached from the model or from that code.
"""

import dis
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from meshtrace._torch import frames, modes
from meshtrace._torch.compiler import never_compile_at_all
from meshtrace._torch.dispatch import is_plain
from meshtrace._torch.storages import has_data
from meshtrace._torch.wrappers import HOOK_TABLES, named_members
from meshtrace.machine.tensors import marks

_NUMBERS = (int, float, str, bytes)
#: How far from a module an attribute is sought, and the size of a container that is looked into.
_MAX_DEPTH, _MAX_ITEMS = 4, 32
_SMALL = (type, FunctionType, ModuleType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_Read = Callable[[], object]


@cache
def _is_watched(file: str) -> bool:
    return frames.is_user_file(file) or frames.DDP_HOOKS.holds(file)


class Names:
    """The names that the models' code has been seen to use."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}
        self.codes: set[CodeType] = set()
        never_compile_at_all(self._on_call.__code__)

    @contextmanager
    def learning(self) -> Iterator[None]:
        before = sys.gettrace()
        modes.RESTING_HOOKS.append(self._on_call)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            modes.RESTING_HOOKS.remove(self._on_call)

    @contextmanager
    def learning_alongside(self, is_in_a_model: Callable[[], bool]) -> Iterator[None]:
        """Learn from a traced step, in which another hook of ours may be following the script."""
        before: Any = sys.gettrace()
        seen = set[int]()

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            if id(code := frame.f_code) not in seen:
                seen.add(id(code))
                if _is_watched(code.co_filename) and is_in_a_model():
                    self.add(code, frame.f_globals)
            return before and before(frame, event, argument)

        never_compile_at_all(on_call.__code__)
        if before is None or before in modes.RESTING_HOOKS:
            modes.RESTING_HOOKS.append(on_call)
            sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, _: object) -> None:
        if _is_watched(frame.f_code.co_filename):
            self.add(frame.f_code, frame.f_globals)

    def add(self, code: CodeType, variables: dict[str, Any]) -> None:
        if code in self.codes:
            return
        self.codes.add(code)
        for each in dis.get_instructions(code):
            if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self.globals[id(variables), each.argval] = variables
            elif type(each.argval) is str and each.opcode in (*dis.hasname, *dis.hasconst):
                self.attributes.add(each.argval)


class _HookCount:
    """Counts modules' hooks. Most tables are empty, and stay so until some hook is registered."""

    def __init__(self, tables: Sequence[dict[int, object]]) -> None:
        self._tables, self._filled, self._next_id = tables, tables, -1

    def __call__(self) -> int:
        if self._next_id != RemovableHandle.next_id:
            self._filled, self._next_id = list(filter(None, self._tables)), RemovableHandle.next_id
        return sum(map(len, self._filled))


class State:
    """All that a model's Python depends on, at one moment.

    It keeps no tensor alive that the script has dropped, nor an object that may hold one.
    """

    def __init__(
        self, names: Names, modules: Sequence[nn.Module], *, replays_forwards: bool = True
    ) -> None:
        self._names, self._seen = names, set(map(id, modules))
        self._reads: list[_Read] = []
        #: Most reads are look-ups in plain dicts, which are made without a call each.
        self._tables: list[dict[Any, object]] = []
        self._keys: list[object] = []
        for module in modules if replays_forwards else ():  # Compiled code is not seen to run.
            self._follow(getattr(module.forward, "__func__", module.forward), 0)
        tables = [vars(module)[name] for module in modules for name in HOOK_TABLES]
        self._reads.append(_HookCount(tables))
        self._follow_all((hook for table in tables for hook in table.values()), 0)
        for module in modules:
            self._enter(vars(module), 0)
            self._enter(named_members(module), 0)
            self._follow(type(module), 0)
        for (_, name), variables in list(names.globals.items()):
            self._look_up(variables, name, 0)
        #: How much of the code was known. With more, this state is out of date.
        self.known = len(names.codes)
        self._modules = [weakref.ref(each, self._expire) for each in modules]
        self._values: list[object] | None = list(map(self._kept, self._values_now()))

    def _values_now(self) -> list[object]:
        return [*map(dict.get, self._tables, self._keys), *map(operator.call, self._reads)]

    def holds(self) -> bool:
        now = self._values_now()
        if (before := self._values) is None:
            return False
        others = itertools.compress(itertools.count(), map(operator.is_not, now, before))
        return all(_is_same(now[at], before[at]) for at in others)

    def _kept(self, value: Any) -> object:
        if _has_tensors(value):
            return _Items(type(value), list(map(self._kept, _items_of(value))))
        may_be_large = isinstance(value, torch.Tensor | nn.Module) or (
            type(value).__weakrefoffset__ and type(value) not in _SMALL and _is_the_users(value)
        )
        return _Weak(value, self._expire) if may_be_large else value

    def _expire(self, _: object) -> None:
        self._tables, self._keys, self._reads, self._values = [], [], [], None

    def _add(self, read: _Read, depth: int) -> None:
        self._reads.append(read)
        self._follow(read(), depth + 1)

    def _look_up(self, variables: Any, key: object, depth: int) -> None:
        if type(variables) is not dict:
            return self._add(partial(variables.get, key), depth)
        self._tables.append(variables)
        self._keys.append(key)
        return self._follow(variables.get(key), depth + 1)

    def _enter(self, variables: Any, depth: int, keys: Iterable[object] | None = None) -> None:
        for key in variables.keys() & self._names.attributes if keys is None else keys:
            if not (_is_a_weight(variables[key]) or _is_torchs_own(variables, key)):
                self._look_up(variables, key, depth)

    def _follow_all(self, values: Iterable[object], depth: int) -> None:
        for each in values:
            self._follow(each, depth)

    def _follow(self, value: Any, depth: int) -> None:
        if (
            value is None
            or type(value) in _NUMBERS
            or depth > _MAX_DEPTH
            or id(value) in self._seen
        ):
            return
        self._seen.add(id(value))
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if _holds_true_values(value):
                self._reads.append(partial(_version_of, weakref.ref(value)))
        elif _has_tensors(value):
            self._follow_all(_items_of(value), depth + 1)
        elif issubclass(kind, dict):
            self._reads.append(value.__len__)
            self._enter(value, depth, list(value) if len(value) <= _MAX_ITEMS else None)
        elif kind.__module__ in ("builtins", "collections") and hasattr(kind, "__len__"):
            self._reads.append(value.__len__)
            for index in range(len(value)) if kind is list and len(value) <= _MAX_ITEMS else ():
                self._add(lambda index=index: value[index] if index < len(value) else None, depth)  # type: ignore[misc]
        elif kind is MethodType:
            self._follow_all((value.__func__, value.__self__), depth)
        elif kind is partial:
            if _has_tensors(_given_to(reference := weakref.ref(value))):
                self._reads.append(partial(_given_to, reference))
            self._follow_all((value.func, *value.args, *value.keywords.values()), depth)
        elif kind is FunctionType:
            self._follow_function(value, depth)
        elif _is_the_users(value):
            self._enter(getattr(value, "__dict__", {}), depth)

    def _follow_function(self, function: FunctionType, depth: int) -> None:
        if not _is_watched(function.__code__.co_filename):
            self._follow(getattr(function, "__wrapped__", None), depth)
            return
        if not depth:
            self._names.add(function.__code__, function.__globals__)
        for cell in function.__closure__ if function.__closure__ else ():
            self._add(partial(_content, cell), depth)


class _Weak(weakref.ref[Any]):
    """Stands for an object in a ``State``."""


class _Items(NamedTuple):
    """Stands for a container of tensors, to which there can be no weak reference."""

    kind: type
    items: Sequence[object]


def _items_of(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _has_tensors(value: Any, depth: int = 2) -> bool:
    if type(value) not in (dict, list, tuple) or not depth:
        return False
    first = itertools.islice(value.values() if type(value) is dict else value, _MAX_ITEMS)
    return any(isinstance(each, torch.Tensor) or _has_tensors(each, depth - 1) for each in first)


def _is_same(a: Any, b: Any) -> bool:
    """Return whether a value is one that was kept, or an equal number or small container."""
    if type(b) is _Weak:
        return a is b()
    if type(b) is _Items:
        items = _items_of(a) if type(a) is b.kind else None
        return (
            items is not None and len(items) == len(b.items) and all(map(_is_same, items, b.items))
        )
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (dict, list, tuple) and len(a) == len(b) <= _MAX_ITEMS:
        parts = (
            zip(a.items(), b.items(), strict=True) if type(a) is dict else zip(a, b, strict=True)
        )
        return all(_is_same(*each) for each in parts)
    return type(a) in (*_NUMBERS, torch.Size, torch.device, MethodType) and bool(a == b)


def _given_to(reference: Callable[[], partial[Any] | None]) -> list[object]:
    return [*own.args, *own.keywords.values()] if (own := reference()) else []


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_torchs_own(variables: Any, key: object) -> bool:
    """Return whether it is one of the attributes that every module has."""
    return key in _OF_EVERY_MODULE and "_parameters" in variables


def _is_a_weight(value: object) -> bool:
    """Return whether it is a parameter, or one of the views that the first FSDP makes of one."""
    return isinstance(value, torch.Tensor) and (
        isinstance(value, nn.Parameter) or isinstance(value._base, nn.Parameter)
    )


def _version_of(reference: Callable[[], torch.Tensor | None]) -> int | None:
    tensor = reference()
    return None if tensor is None else tensor._version * _holds_true_values(tensor)


def _holds_true_values(tensor: torch.Tensor) -> bool:
    is_plain_data = is_plain(tensor) and has_data(tensor) and not tensor.is_inference()
    return is_plain_data and not marks.origin_of([tensor])


def _is_the_users(value: object) -> bool:
    """Return whether an object may hold a job's state. Of modules, only the user's own do."""
    if isinstance(value, ModuleType):
        return frames.is_own_file(vars(value).get("__file__") or "<built in>")
    kind = value if isinstance(value, type) else type(value)
    is_plain = kind.__module__ in ("argparse", "types", "__main__")
    return is_plain or _is_watched(frames.file_of_class(kind) or "<built in>")
