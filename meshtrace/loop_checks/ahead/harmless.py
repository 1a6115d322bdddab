"""Tells the code that cannot change how much memory a job needs, such as a line of its log."""

import ast
import re
from collections.abc import Iterable, Sequence

from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.walk import Place, Spot

_OF_A_RATE = re.compile(
    r"(?i)(?<![a-z])(lrs?|learning_rates?|momentum|weight_decay|scheduler|sched)(?![a-z])"
)
_NOTING = re.compile(
    r"(?i)(\w+_)?(print0?|log(_\w+)?|info|debug|warn(ing)?|write|flush|seed|exit|quit)"
    r"|add_scalars?|set_(epoch|description|postfix)"
    r"|min|max|abs|len|sum|round|int|float|str|format|join|item|time|cos|exp|sqrt"
)


def acting(spots: Sequence[Spot]) -> list[Spot]:
    """Return the spots but for the harmless ones, and for the functions that give a rate."""
    parts = {part for node, place in spots for part in _harmless_parts(node, place)}
    calls = (
        place.values.call_of(node.value, place.scope)
        for node, place in spots
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and node in parts
    )
    called = {each.code for each in calls if each}
    return [e for e in spots if e.node not in parts and e.place.codes[0] not in called]


def _harmless_parts(node: ast.AST, place: Place) -> Iterable[ast.AST]:
    """A number in a text, or in a dict such as a checkpoint, is only noted."""
    match node:
        case ast.While(test):
            return ast.walk(test)
        case ast.JoinedStr():
            return ast.walk(node)
        case ast.Dict(_, values):
            return values
    return ast.walk(node) if isinstance(node, ast.stmt) and are_harmless([node], place) else ()


def are_harmless(block: Sequence[ast.stmt], place: Place) -> bool:
    """A block that ends the training is, since the script's ending is run anyway."""
    match block:
        case [*_, ast.Break() | ast.Raise()]:
            return True
        case [*_, ast.Return()] if place.line is not None:
            return True
    return all(_is_harmless(each, place) for each in block)


def _is_harmless(node: ast.stmt, place: Place) -> bool:
    if _OF_A_RATE.search(place.codes[0].co_name) and place.line is None:
        return True
    match node:
        case ast.If(_, body, orelse) | ast.For(_, _, body, orelse):
            is_running = place.holds_the_line(node)
            return not is_running and are_harmless(body, place) and are_harmless(orelse, place)
        case ast.Assign([target]) | ast.AugAssign(target) if _is_of_a_rate(target):
            return True
        case ast.Assign([target], value) | ast.AugAssign(target, _, value):
            numbers = (place.values.present(each, place.scope) for each in (target, value))
            return float in map(type, numbers) and _only_notes(value)
        case ast.Expr(ast.Call(function) as call):
            return _is_of_a_rate(function) or _only_notes(call)
    return isinstance(node, ast.Pass | ast.Assert)


def _is_of_a_rate(node: ast.expr) -> bool:
    return bool(_OF_A_RATE.search(ast.unparse(node)))


def _only_notes(node: ast.expr) -> bool:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return all(_NOTING.fullmatch(name_of(each) or "") for each in calls)
