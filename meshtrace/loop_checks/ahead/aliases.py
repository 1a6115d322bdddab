"""Sees through a function's variables, to the expressions that they are given."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from types import CodeType

from meshtrace.tracing.following.syntax import body_of


def assignments_in(block: Sequence[ast.stmt]) -> dict[str, list[ast.expr | None]]:
    """Return what each variable gets. None stands for any other way than a plain ``=``."""
    parts = [each for line in block for each in ast.walk(line)]
    plain = {t: each.value for each in parts if isinstance(each, ast.Assign) for t in each.targets}
    found = defaultdict(list)
    for each in parts:
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            found[each.id].append(plain.get(each))
    return found


@cache
def _assignments_of(code: CodeType) -> Mapping[str, Sequence[ast.expr | None]]:
    return assignments_in(body_of(code) or ())


def parts_of(
    node: ast.AST, code: CodeType, is_final: Callable[[ast.AST], bool]
) -> Iterator[ast.AST]:
    """Yield an expression's parts, and those of what its variables get, unless they are final."""
    given, waiting = dict(_assignments_of(code)), [node]
    while waiting:
        for part in ast.walk(waiting.pop()):
            yield part
            if isinstance(part, ast.Name) and not is_final(part):
                waiting += filter(None, given.pop(part.id, ()))


def name_of(function: ast.expr) -> str:
    """Return the last part of the name by which a function is called."""
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")
