"""Where the script's own source sets each name, and whether that is all before its loop."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Literal, NamedTuple

from meshtrace._torch import frames
from meshtrace.tracing.following.syntax import tree_of

#: A file, with the first line and the name of a function in it.
Scope = tuple[str, int, str]
_FILLERS = ("append", "appendleft", "extend", "insert", "update", "setdefault")


def scope_of(code: CodeType) -> Scope:
    return code.co_filename, code.co_firstlineno, code.co_name


class Setting(NamedTuple):
    """One place that gives a name a value, or that puts something into its value."""

    kind: Literal["variable", "attribute", "content"]
    statement: ast.AST
    scope: Scope
    #: Whether it comes before the loop, as what a constructor does is taken to.
    is_early: bool
    #: Whether other functions see the variable.
    is_shared: bool = False


class Settings:
    """Variables and attributes are told apart only by their names."""

    def __init__(self, running: Mapping[CodeType, int]) -> None:
        """``running`` has the lines of the loop's function and of its callers."""
        self._running = {scope_of(code): line for code, line in running.items()}
        self._settings = defaultdict[str, list[Setting]](list)
        #: The string constants and the keywords, with repeats, and the fixed parts of f-strings.
        self.words, self.fragments = list[str](), set[str]()
        modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
        files = {vars(each).get("__file__") or "" for each in modules}
        for file in files | {each.co_filename for each in running}:
            if file and frames.is_own_file(file):
                self._read(tree_of(file), (file, 1, "<module>"))

    def of(self, node: ast.AST, scope: Scope) -> list[Setting]:
        """Return what may have set an attribute, or a variable that this function reads."""
        if isinstance(node, ast.Attribute):
            return [each for each in self._settings[node.attr] if each.kind == "attribute"]
        found = (each for each in self._settings[_name_of(node)] if each.kind == "variable")
        return [e for e in found if e.scope == scope or (e.is_shared and e.scope[0] == scope[0])]

    def is_filled_late(self, node: ast.AST) -> bool:
        return any(e.kind == "content" and not e.is_early for e in self._settings[_name_of(node)])

    def _read(self, root: ast.AST, scope: Scope) -> None:
        parts, loop = list(_parts(root, root)), self._first_late_line(root, scope)
        declared = (each for each, _ in parts if isinstance(each, ast.Global | ast.Nonlocal))
        shared = {name for each in declared for name in each.names}
        for node, statement in parts:
            for kind, name in _set_by(node):
                is_shared = isinstance(root, ast.Module) or name in shared
                is_early = getattr(statement, "lineno", 0) < loop
                self._settings[name].append(Setting(kind, statement, scope, is_early, is_shared))
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    self._read(node, (scope[0], first, node.name))
                case ast.Constant(str(word)) | ast.keyword(str(word)):
                    self.words.append(word)
                case ast.JoinedStr(pieces):
                    self.fragments |= {str(e.value) for e in pieces if isinstance(e, ast.Constant)}

    def _first_late_line(self, root: ast.AST, scope: Scope) -> float:
        if (line := self._running.get(scope)) is None:
            is_early = isinstance(root, ast.Module | ast.ClassDef) or scope[2].endswith("init__")
            return float("inf") if is_early else 0
        around = (
            node.lineno
            for node, _ in _parts(root, root)
            if isinstance(node, ast.For | ast.While | ast.Assign | ast.AnnAssign | ast.Expr)
            and node.lineno <= line <= (node.end_lineno or 0)
        )
        return min(around, default=line)


def _parts(node: ast.AST, statement: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield each with its statement. Definitions are not entered."""
    for part in ast.iter_child_nodes(node):
        yield part, (own := part if isinstance(part, ast.stmt) else statement)
        if not isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _parts(part, own)


def _set_by(node: ast.AST) -> Sequence[tuple[Literal["variable", "attribute", "content"], str]]:
    match node:
        case (
            ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name)
        ):
            return [("variable", name)]
        case ast.alias(name, other):
            return [("variable", other or name.partition(".")[0])]
        case ast.Attribute(_, name, ast.Store()):
            return [("attribute", name)]
        case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
            return [("attribute", name)]
        case ast.Subscript(owner, _, ast.Store()) | ast.AugAssign(owner):
            return [("content", _name_of(each)) for each in _owners(owner)]
        case ast.Call(ast.Attribute(owner, method)) if method in _FILLERS:
            return [("content", _name_of(each)) for each in _owners(owner)]
    return []


def _owners(node: ast.AST) -> Iterator[ast.AST]:
    """``history["loss"].append`` also fills ``history``."""
    yield node
    if isinstance(node, ast.Subscript):
        yield from _owners(node.value)


def _name_of(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return ""
