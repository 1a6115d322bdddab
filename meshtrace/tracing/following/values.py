"""A value on every rank, and arithmetic on such values that runs none of the user's code."""

import datetime
import enum
import inspect
import operator
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from functools import cached_property, lru_cache
from itertools import islice, repeat
from typing import Any

import numpy
import torch
import torch.distributed as dist

from meshtrace.tracing.following.decisions import RankSet

#: Nothing is worked out that takes more items than this, on all ranks together.
_MAX_ITEMS = 1 << 22
_FEW = 4
_NUMBERS = (int, float, numpy.number, numpy.bool_)
_ATOMS = (*_NUMBERS, str, bytes, range, slice, type, types.NoneType, enum.Enum)
_CONTAINERS: tuple[type, ...] = (
    tuple,
    list,
    set,
    frozenset,
    dict,
    type({}.keys()),
    type({}.values()),
)
#: Descriptors that run no code of their own. The last is that of a named tuple's fields.
_PASSIVE = (
    *(types.FunctionType, types.MethodDescriptorType, types.MemberDescriptorType),
    *(
        staticmethod,
        classmethod,
        type(vars(dist.ProcessGroup)["size"]),
        type(inspect.Attribute.name),
    ),
)


class Missing(enum.Enum):
    UNKNOWN = "a value that cannot be seen, and that does not come from the rank's number"
    OPAQUE = "a value that comes from the rank's number in a way that cannot be worked out"


UNKNOWN, OPAQUE = Missing.UNKNOWN, Missing.OPAQUE


class PerRank:
    """A value that is not the same on all ranks. Two are equal only if they are one object."""

    def __init__(self, values: Sequence[Any], rank: int) -> None:
        self.values, self.rank, self.own = values, rank, values[rank]

    @cached_property
    def truths(self) -> dict[Hashable, RankSet]:
        """The ranks on which it is True, False and ``UNKNOWN``."""
        return _grouped(map(truth, self.values))

    @cached_property
    def kinds(self) -> dict[Hashable, RankSet]:
        """The ranks with rank 0's value, those with a rare one of a few values, and the rest.

        If a value changes from rank to rank, as a seed does, any two show what it decides.
        """
        keys = list(map(_key, self.values))
        counts = Counter(keys)
        is_few = len(counts) <= _FEW
        return _grouped("first" if key == keys[0] else f"{is_few and counts[key]}" for key in keys)

    @cached_property
    def few_values(self) -> dict[Hashable, RankSet] | None:
        """The ranks with each value, if there are so few that one rank can be traced for each."""
        keys = list(map(_key, self.values))
        return _grouped(keys) if len(set(keys)) <= _FEW else None

    @cached_property
    def extremes(self) -> dict[Hashable, RankSet]:
        """The ranks with the least value, and those with the greatest."""
        ends = {min(self.values): "least", max(self.values): "greatest"}
        return {end: ranks for end, ranks in _grouped(map(ends.get, self.values)).items() if end}


def _grouped(keys: Iterable[Hashable]) -> dict[Hashable, RankSet]:
    places = defaultdict(list)
    for rank, key in enumerate(keys):
        places[key].append(rank)
    sets = {}
    for key, ranks in places.items():
        bits = numpy.zeros(ranks[-1] + 1, bool)
        bits[ranks] = True
        sets[key] = int.from_bytes(numpy.packbits(bits, bitorder="little").tobytes(), "little")
    return sets


def is_a(value: object, kinds: Any) -> bool:
    """Like ``isinstance``, which would ask a proxy of the user's for its ``__class__``."""
    return issubclass(type(value), kinds)


def is_marked(value: object) -> bool:
    """Return whether a value comes from the rank's number."""
    return type(value) is PerRank or value is OPAQUE


def is_number(value: object) -> bool:
    return is_a(value, _NUMBERS)


def own(value: Any) -> Any:
    return value.own if type(value) is PerRank else value


def truth(value: object) -> bool | Missing:
    if type(value) is Missing:
        return UNKNOWN
    if is_a(value, (*_ATOMS, *_CONTAINERS)):
        return bool(value)
    return UNKNOWN if hasattr(type(value), "__bool__") or is_a(value, Sized) else True


def kept(value: Any) -> Any:
    """Return a value, or ``UNKNOWN`` for one that could keep a tensor's memory alive."""
    if is_a(value, _CONTAINERS):
        items = value.values() if is_a(value, dict) else value
        return UNKNOWN if any(kept(each) is not each for each in islice(items, 8)) else value
    return UNKNOWN if is_a(value, (torch.Tensor, torch.nn.Module)) else value


def is_plain(value: Any) -> bool:
    """Return whether Python's operators work on a value without calling any other code."""
    if is_a(value, numpy.ndarray):
        return value.dtype.kind in "biuf"
    if is_a(value, _CONTAINERS):
        return len(value) <= _MAX_ITEMS and all(map(is_plain, value))
    return is_a(value, _ATOMS) and type(value) is not Missing


def _key(value: Any) -> Hashable:
    if is_a(value, (*_NUMBERS, str, bytes, range)):
        return value
    if is_a(value, (tuple, list)):
        return tuple(map(_key, value))
    return repr(value) if is_a(value, (slice, set, frozenset, numpy.ndarray)) else (id(value),)


def matches(mark: object, live: Any) -> bool:
    """Return whether a variable that holds ``live`` can still be the one that was marked."""
    if live is UNKNOWN:
        return True
    if mark is OPAQUE:
        is_tensor = is_a(live, torch.Tensor) and not live.is_floating_point() and live.numel() == 1
        return is_number(live) or is_tensor
    if type(known := own(mark)) is Missing:
        return True
    if is_a(known, (tuple, list)):
        is_alike = type(known) is type(live) and len(known) == len(live)
        return is_alike and all(map(matches, known, live))
    return type(known) is type(live) and _key(known) == _key(live)


def per_rank(values: Sequence[Any], rank: int) -> Any:
    """Return the values of all ranks as a ``PerRank``, or the one value if they are equal."""
    first = _key(values[0])
    is_even = all(each is values[0] or _key(each) == first for each in values)
    return values[0] if is_even else PerRank(values, rank)


def on_each_rank(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function that has no side effects. A rank on which it raises gets ``UNKNOWN``."""
    if all(is_a(each, (PerRank, int, float, str, Missing)) for each in operands):
        return _remembered(function, *operands)
    return _applied(function, *operands)


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    def result(*given: Any) -> Any:
        try:
            return function(*given)
        except Exception:
            return UNKNOWN

    if not (marked := [each for each in operands if type(each) is PerRank]):
        return result(*operands)
    last = result(*(each.values[-1] if type(each) is PerRank else each for each in operands))
    if is_a(last, (*_CONTAINERS, str, bytes)) and len(last) * len(marked[0].values) > _MAX_ITEMS:
        return UNKNOWN
    columns = (each.values if type(each) is PerRank else repeat(each) for each in operands)
    return per_rank(list(map(result, *columns)), marked[0].rank)


_remembered = lru_cache(maxsize=256, typed=True)(_applied)


def computed(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply an operator or a builtin, if all operands are plain data."""
    if all(is_plain(own(each)) or type(each) is PerRank for each in operands):
        return on_each_rank(_on_plain_data(function), *operands)
    is_data = any(is_a(each, torch.Tensor) and each.is_floating_point() for each in operands)
    is_text = any(is_a(own(each), str) for each in operands)
    return OPAQUE if any(map(is_marked, operands)) and not (is_data or is_text) else UNKNOWN


@lru_cache(maxsize=256)
def _on_plain_data(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*given: Any) -> Any:
        for each in given:
            if type(each) is int:
                continue
            is_tuple = is_a(each, (tuple, list))  # Only one that differs by rank is unchecked.
            if type(each) is Missing or (is_tuple and not all(map(is_plain, each[:8]))):
                return UNKNOWN
            if not is_a(each, (*_ATOMS, *_CONTAINERS, numpy.ndarray)):
                return UNKNOWN
        return function(*given)

    return apply


def item(container: Any, key: Any, default: Any = UNKNOWN) -> Any:
    """Look up an item of one of Python's or NumPy's own containers."""
    if not is_plain(key):
        return UNKNOWN
    if is_a(container, dict):
        return kept(dict.get(container, key, default))
    is_own = type(container) in (list, str, bytes, range, numpy.ndarray) or is_a(container, tuple)
    return kept(operator.getitem(container, key)) if is_own else UNKNOWN


def attribute(owner: Any, name: str) -> Any:
    """Look up an attribute, unless that takes a property or any other code."""
    if type(owner) is Missing:
        return owner
    is_metadata = is_a(owner, torch.Tensor) and name in ("shape", "device")
    if is_metadata or is_a(owner, (slice, range, torch.device, datetime.datetime)):
        return getattr(owner, name, UNKNOWN)
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN and is_a(owner, torch.nn.Module):
        return vars(owner).get("_modules", {}).get(name, UNKNOWN)
    if is_a(owner, type) and is_a(found, (staticmethod, classmethod)):
        return found.__get__(None, owner)
    if found is not inspect.getattr_static(type(owner), name, None):
        return found
    if is_a(found, _PASSIVE):
        return _applied(found.__get__, owner, type(owner))
    return UNKNOWN if hasattr(type(found), "__get__") else found


def merged(ranks: RankSet, new: Any, old: Any, *, rank: int, world: int) -> Any:
    """Return ``new`` for these ranks, and ``old`` for the others."""
    if new is OPAQUE or old is OPAQUE:
        return OPAQUE
    return on_each_rank(_pick, _members(ranks, rank, world), kept(new), kept(old))


def _pick(is_new: bool, new: Any, old: Any) -> Any:
    return new if is_new else old


@lru_cache(maxsize=64)
def _members(ranks: RankSet, rank: int, world: int) -> PerRank:
    return PerRank([bit == "1" for bit in f"{ranks:0{world}b}"[::-1]], rank)


def as_tuple(*items: Any) -> tuple[Any, ...]:
    return items
