"""The statements of a running function, by line."""

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from types import CodeType

#: Where an expression ends, as a line and a column. No two calls or look-ups end in one place.
Position = tuple[int | None, int | None]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


def position_of(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno, node.end_col_offset


class Statement:
    """A simple statement, or the first line of a compound one."""

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        #: Further statements that share its last line.
        self.rest: list[ast.stmt] = []

    @cached_property
    def parts(self) -> list[ast.AST]:
        return [part for node in (self.node, *self.rest) for part in _own_parts(node)]

    @cached_property
    def variables(self) -> set[str]:
        return {part.id for part in self.parts if isinstance(part, ast.Name)}

    @cached_property
    def names(self) -> set[str]:
        """Its variables, attributes and keys."""
        words = (
            getattr(part, key, None) for part in self.parts for key in ("attr", "name", "value")
        )
        return self.variables | {word for word in words if type(word) is str}

    @cached_property
    def calls(self) -> dict[Position, ast.Call | ast.Subscript]:
        return {position_of(n): n for n in self.parts if isinstance(n, ast.Call | ast.Subscript)}


def _own_parts(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for field, value in ast.iter_fields(node) if not isinstance(node, _FUNCTIONS) else ():
        if not (field in _BLOCKS and isinstance(value, list)):
            for child in value if isinstance(value, list) else [value]:
                yield from _own_parts(child) if isinstance(child, ast.AST) else ()


def _statements(block: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    for node in block:
        if isinstance(node, ast.stmt):
            yield node
        for field in _BLOCKS if not isinstance(node, _FUNCTIONS) else ():
            yield from _statements(getattr(node, field, ()))


@cache
def tree_of(file: str) -> ast.Module:
    """It is empty if the source is not there."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _definitions(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield the functions and classes, nested ones too, without a look at any expression."""
    for node in _statements(block):
        if isinstance(node, _FUNCTIONS):
            yield node
            yield from _definitions(node.body)


@cache
def _bodies(file: str, *, of_lambdas: bool) -> dict[tuple[int, str], list[Sequence[ast.stmt]]]:
    """Return the body of each function in a file, by its first line and its name."""
    bodies: dict[tuple[int, str], list[Sequence[ast.stmt]]] = defaultdict(list)
    if (tree := tree_of(file)).body:
        bodies[1, "<module>"].append(tree.body)
    for node in ast.walk(tree) if of_lambdas else _definitions(tree.body):
        if isinstance(node, ast.Lambda):
            bodies[node.lineno, "<lambda>"].append(
                [ast.copy_location(ast.Return(node.body), node.body)]
            )
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            bodies[first, node.name].append(node.body)
    return bodies


@cache
def body_of(code: CodeType) -> Sequence[ast.stmt] | None:
    """Return a function's statements, or None if its source is not there."""
    bodies = _bodies(code.co_filename, of_lambdas="<lambda>" in code.co_name)
    ends = {(line, column) for _, line, _, column in code.co_positions()}
    found = bodies.get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:  # Lambdas on one line.
        found = [body for body in found if position_of(body[0]) in ends]
    if not found and "resume_in" in code.co_name:  # Dynamo goes on there after a graph break.
        inside = [(first, name) for first, name in bodies if f"_{name}_at_" in code.co_name]
        found = bodies[max(each for each in inside if each[0] <= code.co_firstlineno)]
    return found[0] if found else None


def statements_of(code: CodeType) -> dict[int, Statement] | None:
    """Return the statement on each line of a function, or None if its source is not there."""
    if (body := body_of(code)) is None:
        return None
    by_line: dict[int, Statement] = {}
    for node in _statements(body):
        statement = by_line.get(node.lineno) or Statement(node)
        if statement.node is not node:
            statement.rest.append(node)
        lines = (getattr(part, "end_lineno", 0) for part in list(_own_parts(node))[1:])
        is_simple = not any(hasattr(node, field) for field in _BLOCKS)
        last = (node.end_lineno or 0) if is_simple else max(lines, default=0)
        by_line.update(dict.fromkeys(range(node.lineno, max(last, node.lineno) + 1), statement))
    return by_line
