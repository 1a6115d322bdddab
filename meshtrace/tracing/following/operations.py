"""Python's operators and builtins on one rank's values, some of which may be unknown."""

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from meshtrace.tracing.following.values import (
    OPAQUE,
    UNKNOWN,
    Missing,
    PerRank,
    is_marked,
    is_number,
    is_plain,
    item,
    matches,
    on_each_rank,
    truth,
)

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}


def if_it_matches(mark: Any, live: Any) -> Any:
    return mark if is_marked(mark) and matches(mark, live) else live


def are_numbers(value: Any) -> bool:
    return type(value) is PerRank and all(map(is_number, value.values))


def unpacked(target: ast.expr, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    for index, each in enumerate(target.elts) if isinstance(target, ast.Tuple) else ():
        yield from unpacked(each, on_each_rank(item, value, index))


@functools.cache
def method(name: str) -> Callable[..., Any]:
    return lambda receiver, *values: getattr(receiver, name)(*values)


def among(items: list[Any], *, is_in: bool) -> Callable[[Any], Any]:
    """Return a test that takes no longer for a long list of ranks than for a short one."""
    known = set(items) if all(map(is_number, items)) else items
    return lambda value: (value in known) is is_in if is_plain(value) else as_missing(value)


def as_missing(value: Any) -> Missing:
    return OPAQUE if value is OPAQUE else UNKNOWN


def negated(value: Any) -> Any:
    return UNKNOWN if (known := truth(value)) is UNKNOWN else not known


def both(first: Any, second: Any) -> Any:
    if first is OPAQUE or second is OPAQUE:
        return OPAQUE
    truths = (truth(first), truth(second))
    return False if False in truths else UNKNOWN if UNKNOWN in truths else True


def identical(left: Any, right: Any, wanted: bool) -> Any:
    return UNKNOWN if Missing in (type(left), type(right)) else (left is right) is wanted


def chosen(condition: Any, if_true: Any, if_false: Any) -> Any:
    return UNKNOWN if (known := truth(condition)) is UNKNOWN else if_true if known else if_false


def selected(*pairs: Any) -> Any:
    if any(each is UNKNOWN for each in pairs[::2]):
        return UNKNOWN
    return [value for is_kept, value in zip(pairs[::2], pairs[1::2], strict=True) if is_kept]


def first(items: list[Any], default: Any = UNKNOWN) -> Any:
    return items[0] if items else default


def length(value: Any) -> Any:
    return (
        len(value)
        if type(value) in (list, tuple, str, range, dict, set, numpy.ndarray)
        else UNKNOWN
    )


def joined(*parts: str) -> str:
    return "".join(parts)


def shape_at(container: Any, key: Any) -> Any:
    """Return the shape of a tensor in a list or a dictionary, which is all that is kept of it."""
    found = container[key] if type(container) in (list, tuple, dict) and is_plain(key) else None
    return tuple(found.shape) if type(found) is torch.Tensor else None
