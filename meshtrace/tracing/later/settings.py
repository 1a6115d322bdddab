"""Where the script's own source sets each name, and how values go from one name to another."""

import ast
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Literal, NamedTuple

from meshtrace._torch import frames
from meshtrace.tracing.following.syntax import tree_of

#: A file, with the first line and the name of a function in it.
Scope = tuple[str, int, str]
#: Content is put into a name's value. Any other method that is called on it is a touch.
Kind = Literal["variable", "attribute", "content", "touch"]
Time = Literal["before", "in", "after"]
#: In a large code base many things share a name. Only so many of them are looked at.
_MAX_CALLS, _MAX_USES = 8, 64
_FILLERS = ("append", "appendleft", "add", "extend", "insert", "update", "setdefault")
_FILLS_ITS_ARGUMENT = re.compile(r"heap(push|pushpop|replace)|insort\w*|all_gather_object")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def scope_of(code: CodeType) -> Scope:
    return code.co_filename, code.co_firstlineno, code.co_name


class Term(NamedTuple):
    """An expression, with the function that it lies in."""

    node: ast.AST
    scope: Scope


class Setting(NamedTuple):
    """One place that gives a name a value, or that changes its value."""

    kind: Kind
    statement: ast.stmt
    scope: Scope
    #: The key of some content, if the source spells it out, or the method of a touch.
    key: object = None


class Settings:
    """Attributes and functions are told apart only by their names."""

    def __init__(self, running: Mapping[CodeType, int]) -> None:
        """``running`` has the lines of the loop's function and of its callers."""
        self._running = {scope_of(code): line for code, line in running.items()}
        self.attributes = defaultdict[str, list[Setting]](list)
        self._variables = defaultdict[tuple[str, Scope], list[Setting]](list)
        #: Content and touches. Only those of a short-lived variable have a scope in their key.
        self.changes = defaultdict[tuple[str, Scope | None], list[Setting]](list)
        #: The names under which any file imports a module.
        self.modules = set[str]()
        self._found = list[tuple[str, Setting]]()
        #: By the names of the script's functions. A constructor has that of its class.
        self.functions = defaultdict[str, list[tuple[ast.arguments, Scope]]](list)
        self.results = defaultdict[str, list[Term]](list)
        self._calls = defaultdict[str, list[tuple[ast.Call, Scope]]](list)
        #: The calls that are given a name, and the assignments that copy it.
        self._uses = defaultdict[str, list[Term]](list)
        self.parents, self._outer = dict[ast.AST, ast.AST](), dict[Scope, Scope]()
        self._shared, self._loops = set[tuple[str, Scope]](), dict[Scope, tuple[int, int]]()
        self._statements, self._times = defaultdict[str, list[Term]](list), dict[Scope, Time]()
        modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
        files = {vars(each).get("__file__") or "" for each in modules}
        for file in files | {each.co_filename for each in running}:
            if file and frames.is_own_file(file):
                self._read(tree_of(file), None, (file, 1, "<module>"))
        self._sort()

    def _sort(self) -> None:
        self._own = {
            (name, e.scope) for name, e in self._found if e.kind == "variable"
        } - self._shared
        for name, each in self._found:
            if each.kind == "variable":
                self._variables[name, self._home_of(name, each.scope)].append(each)
            elif each.kind == "attribute":
                self.attributes[name].append(each)
            else:
                self.changes[
                    name, each.scope if self.is_short_lived(name, each.scope) else None
                ].append(each)

    def _read(self, parent: ast.AST, statement: ast.stmt | None, scope: Scope) -> None:
        for node in ast.iter_child_nodes(parent):
            self.parents[node], inner = parent, scope
            own = node if isinstance(node, ast.stmt) else statement
            if own:
                for kind, name, key in _set_by(node):
                    self._found.append((name, Setting(kind, own, scope, key)))
            if isinstance(node, _DEFINITIONS):
                inner = (scope[0], min(e.lineno for e in (node, *node.decorator_list)), node.name)
                self._outer[inner] = scope
                if not isinstance(node, ast.ClassDef):
                    self.functions[self._called_as(inner)].append((node.args, inner))
            self._note(node, scope)
            self._read(node, own, inner)

    def _note(self, node: ast.AST, scope: Scope) -> None:
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                self._shared.update((each, scope) for each in names)
            case ast.Import(aliases):
                self.modules.update(e.asname or e.name.partition(".")[0] for e in aliases)
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                self.results[scope[2]].append(Term(value, scope))
            case ast.Assign(
                [ast.Name() | ast.Attribute()], ast.Name(name) | ast.Attribute(_, name)
            ):
                self._uses[name].append(Term(node, scope))
            case ast.Call(function, args, keywords):
                self._calls[name_of(function)].append((node, scope))
                for each in (*args, *(keyword.value for keyword in keywords)):
                    self._uses[name_of(each)].append(Term(node, scope))
        if isinstance(node, ast.stmt):
            self._statements[scope[0]].append(Term(node, scope))
        is_a_part = isinstance(node, ast.For | ast.While | ast.Assign | ast.AnnAssign | ast.Expr)
        if is_a_part and _holds(node, self._running.get(scope, 0)):
            self._loops.setdefault(scope, (node.lineno, node.end_lineno))  # type: ignore[attr-defined]

    def _called_as(self, scope: Scope) -> str:
        return self._outer[scope][2] if scope[2] == "__init__" else scope[2]

    def statement_at(self, file: str, line: int) -> Term | None:
        return next((e for e in reversed(self._statements[file]) if _holds(e.node, line)), None)

    def time_of(self, scope: Scope, line: int) -> Time:
        """Return whether a line runs before the loop, in it or after it."""
        if (running := self._running.get(scope)) is not None:
            first, last = self._loops.get(scope, (running, running))
            return "before" if line < first else "in" if line <= last else "after"
        if scope not in self._times:
            self._times[scope] = "in"  # It may call itself.
            self._times[scope] = self._time_of_calls(scope)
        return self._times[scope]

    def _time_of_calls(self, scope: Scope) -> Time:
        """A library may call a function at any time. No constructor is taken to run late."""
        name = scope[2]
        if name.endswith("init__") or all(each != scope for _, each in self.functions[name]):
            return "before"
        calls = self._calls[name] if len(self._calls[name]) <= _MAX_CALLS else []
        times = {self.time_of(caller, call.lineno) for call, caller in calls}
        return times.pop() if len(times) == 1 and not self._uses[name] else "in"

    def callers_in_the_loop(self, names: re.Pattern[str]) -> Iterator[Scope]:
        """Yield the functions that the loop may run, and that call one of these names."""
        for name in filter(names.fullmatch, list(self._calls)):
            yield from (e for call, e in self._calls[name] if self.time_of(e, call.lineno) == "in")

    def is_short_lived(self, name: str, scope: Scope) -> bool:
        """Return whether a variable is made anew in each call of a function."""
        return (name, scope) in self._own and scope in self._outer and scope not in self._running

    def variables(self, name: str, scope: Scope) -> list[Setting]:
        """Return the places that set the variable which a function reads under this name."""
        return self._variables[name, self._home_of(name, scope)]

    def _home_of(self, name: str, scope: Scope) -> Scope:
        while scope in self._outer and (name, scope) not in self._own:
            scope = self._outer[scope]
        return scope

    def arguments(self, name: str, scope: Scope) -> Iterator[Term]:
        """Yield what the script's calls give for a parameter."""
        called = self._called_as(scope)
        for parameters in (each for each, own in self.functions[called] if own == scope):
            for call, caller in self._calls[called][:_MAX_USES]:
                yield from (Term(e, caller) for n, e in _bound(call, parameters) if n == name)

    def aliases(self, name: str, only: Scope | None) -> Iterator[tuple[str, Scope | None]]:
        """Yield the parameters, variables and attributes that are given a name's value."""
        uses = (each for each in self._uses[name] if only in (None, each.scope))
        for node, scope in itertools.islice(uses, _MAX_USES):
            if isinstance(node, ast.Assign):
                (target,) = node.targets
                is_own = isinstance(target, ast.Name) and self.is_short_lived(target.id, scope)
                yield name_of(target), scope if is_own else None
            elif isinstance(node, ast.Call):
                for parameters, inner in self.functions[name_of(node.func)][:_MAX_CALLS]:
                    yield from (
                        (n, inner) for n, e in _bound(node, parameters) if name_of(e) == name
                    )


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)


def _bound(call: ast.Call, parameters: ast.arguments) -> Iterator[tuple[str, ast.expr]]:
    names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    yield from zip(names[names[:1] in (["self"], ["cls"]) :], call.args, strict=False)
    yield from ((each.arg, each.value) for each in call.keywords if each.arg)


def _set_by(node: ast.AST) -> Iterator[tuple[Kind, str, object]]:
    match node:
        case ast.Name(name, ast.Store()):
            yield "variable", name, None
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name):
            yield "variable", name, None
        case ast.alias(name, other):
            yield "variable", other or name.partition(".")[0], None
        case ast.Attribute(_, name, ast.Store()):
            yield "attribute", name, None
        case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
            yield "attribute", name, None
        case ast.Call(ast.Name("setattr"), [owner, *_]) | ast.AugAssign(ast.Subscript() as owner):
            yield from _filled(owner, None)
        case ast.Call(function, [_, owner, *_]) if name_of(function) == "gather_object":
            yield from _filled(owner, None)
        case ast.Call(function, [owner, *_]) if _FILLS_ITS_ARGUMENT.fullmatch(name_of(function)):
            yield from _filled(owner, None)
        case ast.Subscript(_, _, ast.Store()):
            yield from _filled(node, None)
        case ast.Call(ast.Attribute(owner, method)) if method in _FILLERS:
            yield from _filled(owner, None)
        case ast.Call(ast.Attribute(owner, method)):
            yield "touch", name_of(owner), method


def _filled(owner: ast.AST, key: object) -> Iterator[tuple[Kind, str, object]]:
    """``history["loss"].append`` fills ``history``, under one key."""
    match owner:
        case ast.Subscript(outer, index):
            yield from _filled(outer, key_of(index))
        case ast.Call(ast.Name("vars"), [outer]) | ast.Attribute(outer, "__dict__"):
            yield from _filled(outer, None)
        case ast.Call(ast.Attribute(outer, "setdefault" | "get"), [index, *_]):
            yield from _filled(outer, key_of(index))
        case _:
            yield "content", name_of(owner), key


def key_of(index: ast.AST) -> object:
    return index.value if isinstance(index, ast.Constant) else None


def name_of(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
    return ""
