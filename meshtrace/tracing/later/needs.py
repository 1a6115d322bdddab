"""Follows an expression back through the source, to what the skipped steps would have changed."""

import ast
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

from meshtrace.capture.events import StepsSkipped
from meshtrace.tracing.later.settings import (
    Scope,
    Setting,
    Settings,
    Term,
    key_of,
    name_of,
    scope_of,
)

#: - ``unrun``: something is set by code that may run only in the skipped steps.
#: - ``history``, ``count``: the loop keeps changing a container, or anything else.
#: - ``library``: an object's state is not in the source.
#: - ``listing``: it is asked which files there are. ``text``: a file is read, such as a log.
Need = Literal["unrun", "history", "count", "library", "listing", "text"]
#: How many assignments and calls an expression is followed through, and how many in all.
_MAX_DEPTH, _MAX_TERMS, _MAX_ALIASES = 8, 200, 16
_LISTS = re.compile(r"[ir]?glob|(list|scan|iter)dir|walk|exists|is_?(file|dir)")
_READS = re.compile(r"open|loadtxt|read_\w+")
#: If one of these has returned, it has found a whole checkpoint, whichever that was.
_LOADS = re.compile(r"torch\.load|(.*\.)?load_file")
#: These methods leave nothing behind that an ending could miss.
_HARMLESS = re.compile(
    r"get|items|keys|values|format|join|copy|item|detach|to|cpu|cuda|float|eval|train|step"
    r"|backward|zero_grad|set_epoch|state_dict|(named_)?(parameters|buffers|modules)"
)
_NEGATIVE = {ast.Not, ast.Is, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.NotIn}
#: What these return has the same keys after any number of steps.
_EVALUATES = re.compile(r"evaluate|validate|test|predict")


class Needs:
    def __init__(
        self, settings: Settings, skipped: StepsSkipped | None, *, is_a_librarys: bool
    ) -> None:
        """Without ``skipped``, any code in the loop may be unrun. The loop may be a library's."""
        self._settings, self._is_a_librarys = settings, is_a_librarys
        self._unrun = skipped.lines if skipped else set()
        self._read = set(map(scope_of, skipped.functions if skipped else ()))

    def of(self, terms: Iterable[Term], *, only_keys: bool = False) -> set[Need]:
        """With ``only_keys``, the values that an evaluation returns do not matter."""
        found, seen = set[Need](), set[Term]()
        waiting = deque((each, 0) for each in terms)
        while waiting and len(seen) < _MAX_TERMS:
            term, depth = waiting.popleft()
            if term in seen or depth > _MAX_DEPTH:
                continue
            seen.add(term)
            for node in _reads_in(term.node, only_keys=only_keys, is_failing=not depth):
                for each in self._behind(node, term.scope):
                    if isinstance(each, Term):
                        waiting.append((each, depth + 1))
                    else:
                        found.add(each)
        return found

    def may_call_unseen(self, names: re.Pattern[str]) -> bool:
        """Return whether a function calls one of these, of which it is not known when it runs."""
        return any(each not in self._read for each in self._settings.callers_in_the_loop(names))

    def tests_around(self, term: Term) -> Iterator[Term]:
        """Yield the tests that lead to a place, and the items of the loops around it."""
        for node in self._outwards(term.node):
            match node:
                case ast.If(test) | ast.While(test) | ast.For(_, test):
                    yield Term(test, term.scope)

    def doubts_around(self, term: Term) -> Iterator[Term]:
        """Yield the tests around a place that the real job may pass differently.

        ``if best:`` is not one of them: what it has found is there in the real job too.
        """
        around = set(self._outwards(term.node))
        for each in self.tests_around(term):
            outer = self._settings.parents[each.node]
            is_passed = isinstance(outer, ast.If) and not around.isdisjoint(outer.body)
            parts = (type(part) for part in ast.walk(each.node))
            if not (is_passed and _NEGATIVE.isdisjoint(parts)):
                yield each

    def _outwards(self, node: ast.AST | None) -> Iterator[ast.AST]:
        while node and not isinstance(node, ast.FunctionDef):
            yield node
            node = self._settings.parents.get(node)

    def _behind(self, node: ast.expr, scope: Scope) -> Iterator[Need | Term]:
        settings, name = self._settings, name_of(node)
        if isinstance(node, ast.Call):
            yield from self._of_call(node, scope)
            return
        since, is_fresh = 0, False
        if isinstance(node, ast.Name):
            own = settings.variables(name, scope)
            since = self._last_assignment(own, node, scope)
            own = [
                e for e in own if not since or (e.scope == scope and e.statement.lineno >= since)
            ]
            is_fresh = bool(since) or settings.is_short_lived(name, scope)
            for each in (each for each in own if isinstance(each.statement, ast.FunctionDef)):
                yield from settings.arguments(name, each.scope)
        else:
            own = settings.attributes[name][:_MAX_TERMS]
            yield from settings.results[name][:_MAX_TERMS]  # It may be a property.
        for each in own:
            yield from self._of_setting(each, is_fresh=is_fresh)
        outer = settings.parents.get(node)
        key = key_of(outer.slice) if isinstance(outer, ast.Subscript) else None
        is_a_module = name in settings.modules and all(type(e.statement) is ast.Import for e in own)
        for each in () if is_a_module else self._changes(name, scope if is_fresh else None):
            if each.kind == "touch" or None in (key, each.key) or key == each.key:
                is_own = is_fresh and each.scope == scope
                if not is_own or each.statement.lineno >= since:
                    yield from self._of_setting(each, is_fresh=is_own)

    def _of_call(self, call: ast.Call, scope: Scope) -> Iterator[Need | Term]:
        settings, name = self._settings, name_of(call.func)
        if self._is_a_librarys and not settings.functions[name]:
            yield "library"
        if settings.time_of(scope, call.lineno) != "before":
            yield from settings.results[name][:_MAX_TERMS]
            if _LISTS.fullmatch(name):
                yield "listing"
            elif _READS.fullmatch(name) and not has_a_writing_mode(call):
                yield "text"

    def _last_assignment(self, own: Iterable[Setting], node: ast.Name, scope: Scope) -> int:
        """Return the line of one that comes after the loop, and on every way to this place."""
        parents, around, lines = self._settings.parents, set(self._outwards(node)), [0]
        for each in (
            e.statement for e in own if e.scope == scope and type(e.statement) is ast.Assign
        ):
            blocks = (getattr(parents[each], name, ()) for name in ("body", "orelse"))
            is_on_the_way = any(each in e and not around.isdisjoint(e) for e in blocks)
            is_after = self._settings.time_of(scope, each.lineno) == "after"
            if is_on_the_way and is_after and each not in around and each.lineno <= node.lineno:
                lines.append(each.lineno)
        return max(lines)

    def _changes(self, name: str, scope: Scope | None) -> Iterator[Setting]:
        """Yield those under a name and its aliases. With a ``scope``, it is that function's own."""
        settings, names = self._settings, [(name, scope)]
        for name, scope in names:
            is_short_lived = scope and settings.is_short_lived(name, scope)
            found = settings.changes[name, scope if is_short_lived else None]
            yield from (each for each in found[:_MAX_TERMS] if scope in (None, each.scope))
            new = (each for each in settings.aliases(name, scope) if each not in names)
            names += itertools.islice(new, _MAX_ALIASES - len(names))

    def _of_setting(self, setting: Setting, *, is_fresh: bool) -> Iterator[Need | Term]:
        """A fresh one is made after the loop, or by the call that is running."""
        kind, statement, scope, key = setting
        time = self._settings.time_of(scope, statement.lineno)
        if kind == "touch":
            is_known = _HARMLESS.fullmatch(str(key)) or self._settings.functions[str(key)]
            if time == "in" and not (is_known or is_fresh):
                yield "library"
            return
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return
        if time == "in" and not is_fresh:
            is_unrun = scope not in self._read or (scope[0], statement.lineno) in self._unrun
            yield "unrun" if is_unrun else "history" if kind == "content" else "count"
        yield Term(statement, scope)
        yield from () if time == "before" else self.tests_around(Term(statement, scope))


def has_a_writing_mode(call: ast.AST) -> bool:
    return any(getattr(each, "value", None) in ("w", "wb", "a", "x") for each in ast.walk(call))


def _reads_in(node: ast.AST, *, only_keys: bool, is_failing: bool = False) -> Iterator[ast.expr]:
    """Yield the names, attributes and calls. Of a statement, the blocks are left out."""
    match node:
        case ast.Call(function) if only_keys and _EVALUATES.fullmatch(name_of(function)):
            return
        case ast.Call(function) if not is_failing and _LOADS.fullmatch(ast.unparse(function)):
            return
        case ast.Call(ast.Attribute(owner), args, keywords):
            yield node
            parts = [owner, *args, *keywords]
        case ast.Call() | ast.Name(_, ast.Load()) | ast.Attribute(_, _, ast.Load()):
            yield node
            parts = list(ast.iter_child_nodes(node))
        case _:
            parts = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]
    for each in parts:
        yield from _reads_in(each, only_keys=only_keys)
