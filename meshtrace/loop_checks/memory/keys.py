"""Whether the keys under which the loop stores tensors will come again."""

import ast
from collections.abc import Callable
from typing import Literal

from torch import Tensor

from meshtrace.loop_checks.ahead.aliases import name_of, parts_of
from meshtrace.loop_checks.ahead.conditions import Count, Rising
from meshtrace.loop_checks.ahead.walk import Place

#: A ``counted`` key is some function of a count, such as ``min(step, 4096)``. Any ``other`` comes
#: from the data, from chance or from the place in an epoch.
KeyKind = Literal["new", "counted", "other"]
_NEVER_THE_SAME = {"uuid1", "uuid4", "token_hex", "time", "time_ns", "perf_counter", "monotonic"}


def kind_of_key(
    key: ast.expr, place: Place, holder: object, is_holder: Callable[[ast.AST], bool]
) -> KeyKind:
    """A ``new`` key never comes again. A tensor is a new key, whatever its values."""
    last = next(reversed(dict.keys(holder)), None) if isinstance(holder, dict) else None
    given = (place.value_of(key), *(last if type(last) is tuple else [last]))
    if any(issubclass(type(each), Tensor) for each in given):
        return "new"
    items = key.elts if isinstance(key, ast.Tuple) else ()
    if any(kind_of_key(each, place, None, is_holder) == "new" for each in items):
        return "new"
    parts = list(parts_of(key, place.codes[0], is_holder))
    kinds = {Rising if is_holder(each) else type(place.value_of(each)) for each in parts}
    calls = {name_of(each.func) for each in parts if isinstance(each, ast.Call)}
    left = (e.left for e in parts if isinstance(e, ast.BinOp) and isinstance(e.op, ast.Mod))
    has_a_remainder = any(type(place.value_of(each)) is not str for each in left)
    is_rising = Rising in kinds or calls & _NEVER_THE_SAME
    if is_rising and not (has_a_remainder or calls - _NEVER_THE_SAME - {"len", "str", "format"}):
        return "new"
    return "counted" if kinds & {Rising, Count} else "other"


def possible_keys(holder: object) -> int | None:
    """Return how many keys a dict could have, if they are indices such as those of samples."""
    keys = dict.keys(holder) if isinstance(holder, dict) else ()
    is_of_indices = keys and all(type(each) is int and 0 <= each < 1 << 32 for each in keys)
    return max(keys) + 1 if is_of_indices else None
