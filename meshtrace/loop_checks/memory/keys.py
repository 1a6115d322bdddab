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


def kind_of_key(key: ast.expr, place: Place, is_holder: Callable[[ast.AST], bool]) -> KeyKind:
    """A ``new`` key never comes again. A tensor is a new key, whatever its values."""
    if issubclass(type(place.value_of(key)), Tensor):
        return "new"
    parts = list(parts_of(key, place.codes[0], is_holder))
    kinds = {Rising if is_holder(each) else type(place.value_of(each)) for each in parts}
    calls = {name_of(each.func) for each in parts if isinstance(each, ast.Call)}
    left = (e.left for e in parts if isinstance(e, ast.BinOp) and isinstance(e.op, ast.Mod))
    has_a_remainder = any(type(place.value_of(each)) is not str for each in left)
    if Rising in kinds and not (has_a_remainder or calls - {"len", "str", "format"}):
        return "new"
    return "counted" if kinds & {Rising, Count} else "other"
