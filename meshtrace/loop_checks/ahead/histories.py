"""Finds the lists of numbers that the running loops keep appending to, such as one of losses.

A script may look up its step or its epoch in one, so its length is a count like any other.
"""

import ast
from collections.abc import Sequence
from functools import partial

from meshtrace.loop_checks.ahead.conditions import SCALARS
from meshtrace.loop_checks.ahead.tallies import Tally
from meshtrace.loop_checks.ahead.walk import Spot

#: With more entries, a script's ending could take long over them.
_MAX_ENTRIES = 200_000


def is_an_append(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(_, "append"), [_])):
            return True
    return False


def histories_in(spots: Sequence[Spot]) -> list[Tally]:
    """Setting one repeats its last entry. A list that the loops also shorten is left out."""
    found, shortened = dict[int, Tally](), set[int]()
    for spot in spots:
        match spot.node:
            case ast.Expr(ast.Call(ast.Attribute(owner, "append"), [_])):
                if (
                    type(items := spot.place.value_of(owner)) is list
                    and items
                    and _is_plain(items[-1])
                ):
                    tally = Tally((id(items), "len"), len(items), partial(_fill, items), [spot])
                    found.setdefault(id(items), tally)
            case ast.Attribute(owner, "pop" | "clear") | ast.Subscript(owner, _, ast.Del()):
                shortened.add(id(spot.place.value_of(owner)))
    return [each for key, each in found.items() if key not in shortened]


def _is_plain(entry: object) -> bool:
    if isinstance(entry, dict | tuple | list):
        parts = dict.values(entry) if isinstance(entry, dict) else entry
        return all(isinstance(each, SCALARS) for each in parts)
    return isinstance(entry, SCALARS)


def _fill(items: list[object], length: float) -> None:
    if length <= _MAX_ENTRIES:
        items += items[-1:] * (int(length) - len(items))
