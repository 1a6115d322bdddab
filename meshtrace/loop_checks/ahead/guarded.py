"""The statements of a block, each with the tests and the loops around it."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Loop = ast.For | ast.While


class Guard(NamedTuple):
    test: ast.expr
    #: Whether the test must hold, or fail.
    holds: bool


class Guarded(NamedTuple):
    node: ast.stmt
    guards: tuple[Guard, ...]
    #: The outermost first.
    loops: tuple[Loop, ...]


def statements_in(
    block: Sequence[ast.stmt], guards: tuple[Guard, ...] = (), loops: tuple[Loop, ...] = ()
) -> Iterator[Guarded]:
    """Leave out definitions, and what only an exception or a ``match`` leads to."""
    for node in block:
        yield Guarded(node, guards, loops)
        match node:
            case ast.If(test, body, orelse):
                yield from statements_in(body, (*guards, Guard(test, True)), loops)
                yield from statements_in(orelse, (*guards, Guard(test, False)), loops)
            case ast.For() | ast.While():
                yield from statements_in(node.body, guards, (*loops, node))
            case ast.With(_, body):
                yield from statements_in(body, guards, loops)
            case ast.Try(body, _, orelse, finalbody):
                yield from statements_in([*body, *orelse, *finalbody], guards, loops)


def assigned_by(node: ast.stmt) -> dict[str, ast.expr | None]:
    """Return the variables and attributes that a statement sets, with their values if plain."""
    match node:
        case ast.Assign(targets, value):
            pass
        case ast.AnnAssign(target, ast.expr() as value):
            targets = [target]
        case ast.AugAssign(target) | ast.For(target):
            return dict.fromkeys(_names_in(target))
        case _:
            return {}
    return {
        name: None if isinstance(target, ast.Tuple | ast.List) else value
        for target in targets
        for name in _names_in(target)
    }


def added_by(node: ast.AST) -> ast.expr | None:
    """Return the amount in ``count += amount``, or in ``count = count + amount``."""
    match node:
        case ast.AugAssign(_, ast.Add(), amount):
            return amount
        case ast.Assign([target], ast.BinOp(left, ast.Add(), amount)):
            return amount if ast.unparse(target) == ast.unparse(left) else None
    return None


def targets_of(node: ast.AST) -> Iterator[ast.expr]:
    """Yield each variable, attribute and entry that a statement or a ``:=`` assigns."""
    match node:
        case ast.Assign(targets):
            pass
        case (
            ast.AugAssign(target) | ast.AnnAssign(target) | ast.For(target) | ast.NamedExpr(target)
        ):
            targets = [target]
        case _:
            return
    parts = (part for each in targets for part in ast.walk(each) if isinstance(part, ast.expr))
    yield from (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))


def name_of(node: ast.AST) -> str | None:
    """Return that of a variable, an attribute or a quoted key."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return None


def _names_in(target: ast.expr) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for each in target.elts for name in _names_in(each)]
    return list(filter(None, [name_of(target)]))
