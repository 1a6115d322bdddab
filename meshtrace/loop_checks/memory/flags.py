"""Whether a flag that the loop changes may stop the growth of a pile for good."""

import ast
from collections.abc import Callable, Sequence

from torch import Tensor

from meshtrace.loop_checks.ahead.aliases import parts_of
from meshtrace.loop_checks.ahead.conditions import Count, Gauge
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.walk import Spot


def stops_by_flags(
    test: Spot, spots: Sequence[Spot], is_holder: Callable[[ast.AST], bool]
) -> list[Gauge] | None:
    """Return the counts after which a flag in this test turns for good, as far as they are known.

    None if it has no flag that may do so.
    """
    place, found = test.place, None
    for part in ast.walk(test.node):
        is_a_flag = type(place.values.present(part, place.scope)) is bool
        if is_a_flag and place.value_of(part) is UNKNOWN:
            setters = [each for each in spots if _sets(each.node, _last_name(part))]
            if not _comes_and_goes(setters, is_holder):
                found = [*(found or ()), *_counts_to_the_turn(setters)]
    return found


def _last_name(node: ast.AST) -> object:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(name)):
            return name
    return node


def _sets(node: ast.AST, name: object) -> bool:
    return isinstance(node, ast.Assign) and name in map(_last_name, node.targets)


def _value(setter: Spot) -> ast.expr:
    assert isinstance(setter.node, ast.Assign)
    return setter.node.value


def _comes_and_goes(setters: Sequence[Spot], is_holder: Callable[[ast.AST], bool]) -> bool:
    """Return whether each step sets a flag anew, to a constant or from that step's tensors."""
    for setter in (each for each in setters if each.place.when.holds and not each.place.loops):
        place, value = setter.place, _value(setter)
        if not place.when.is_fixed:
            continue
        if isinstance(value, ast.Constant):
            others = (each for each in setters if each is not setter)
            return not any(
                any(not gauge.is_periodic for gauge in each.place.when.gauges) for each in others
            )
        parts = list(ast.walk(value))
        kinds = {type(place.value_of(each)) for each in parts}
        has_a_past = any(_sets(setter.node, _last_name(each)) for each in parts)
        is_counted = any(issubclass(each, Count) for each in kinds)
        is_of_tensors = any(issubclass(each, Tensor) for each in kinds)
        is_of_the_holder = any(map(is_holder, parts_of(value, place.codes[0], is_holder)))
        return is_of_tensors and not (has_a_past or is_counted or is_of_the_holder)
    return False


def _counts_to_the_turn(setters: Sequence[Spot]) -> Sequence[Gauge]:
    """They are known for ``if len(bank) >= 4096: is_on = False``, if nothing else sets it."""
    match setters:
        case [Spot(ast.Assign(_, ast.Constant()), place)] if place.when.holds is False:
            return place.when.gauges if len(place.when.gauges) == 1 else ()
    return ()
