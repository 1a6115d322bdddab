"""Code whose use of memory goes by a count, in a way that a loop's last steps do not show."""

import ast
from collections.abc import Set

from torch import Tensor

from meshtrace.loop_checks.ahead.conditions import Count, Rising
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.values import MAX_ENTRIES
from meshtrace.loop_checks.ahead.walk import Place, Spot

#: What these give only rises, or only falls, as their arguments rise.
_MONOTONIC = ("min", "max", "int", "float", "round", "ceil", "floor", "sqrt", "log", "log2", "exp")
#: These leave little or nothing of a tensor on the GPU.
_REDUCING = ("item", "cpu", "numpy", "tolist", "mean", "sum")
_LEAST_ELEMENTS = 1 << 10


def scales_by(counts: Set[str], spot: Spot) -> bool:
    """Return whether it is a size such as ``64 * (1 + self.current_epoch)``."""
    match node := spot.node:
        case ast.BinOp(_, ast.Mult() | ast.FloorDiv() | ast.Pow()):
            is_a_count = issubclass(type(spot.place.value_of(node)), Count)
            return is_a_count and not counts.isdisjoint(map(name_of, ast.walk(node)))
    return False


def may_rise_and_fall(spot: Spot) -> bool:
    """Return whether code that is not read makes a size from a count, as ``numpy.interp`` may."""
    match spot.node:
        case ast.Call(ast.Name("int" | "round"), [number]):
            return _is_made_unseen(number, spot.place)
        case ast.Subscript(table, index) if type(sizes := spot.place.value_of(table)) in (
            list,
            tuple,
        ):
            is_a_table = 0 < len(sizes) <= MAX_ENTRIES and all(type(e) is int for e in sizes)
            has_a_peak = is_a_table and max(sizes) > max(sizes[0], sizes[-1])
            return has_a_peak and _is_made_unseen(index, spot.place)
    return False


def _is_made_unseen(node: ast.expr, place: Place) -> bool:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    unread = (
        each
        for each in calls
        if name_of(each.func) not in _MONOTONIC and not place.values.call_of(each, place.scope)
    )
    given = (part for call in unread for each in call.args for part in ast.walk(each))
    return any(type(place.value_of(each)) is Rising for each in given)


def keeps_a_tensor(spot: Spot) -> bool:
    """Return whether it appends a tensor of the GPU's to a list, and so may begin a leak."""
    match spot.node:
        case ast.Expr(ast.Call(ast.Attribute(_, "append"), [item])):
            parts = list(ast.walk(item))
            values = (spot.place.value_of(each) for each in parts if isinstance(each, ast.Name))
            tensors = (each for each in values if issubclass(type(each), Tensor))
            is_large = any(each.is_cuda and each.numel() >= _LEAST_ELEMENTS for each in tensors)
            return is_large and not any(name_of(each) in _REDUCING for each in parts)
    return False
