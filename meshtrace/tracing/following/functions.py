"""What is known of each function that is followed, whichever call of it is running."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType

from meshtrace._torch import frames
from meshtrace.tracing.following.decisions import Decisions
from meshtrace.tracing.following.expressions import Arguments
from meshtrace.tracing.following.marks import Marks
from meshtrace.tracing.following.sources import Sources
from meshtrace.tracing.following.syntax import (
    Statement,
    statements_of,
)


@dataclass(eq=False)
class Follower:
    """What all calls on one rank share."""

    rank: int
    world: int
    sources: Sources
    #: Whether a value that goes where it cannot be followed counts as a test.
    notes_losses: bool = True
    marks: Marks = field(default_factory=Marks)
    decisions: Decisions = field(default_factory=Decisions)
    visits: Counter[Statement] = field(default_factory=Counter)
    _functions: dict[int, "Function"] = field(default_factory=dict)

    def function(self, code: CodeType) -> "Function":
        if id(code) not in self._functions:
            self._functions[id(code)] = Function(code, self.marks.names, self.sources.is_hinted_at)
        return self._functions[id(code)]


class Function:
    """Which lines of a function could use the rank's number."""

    def __init__(self, code: CodeType, marked: set[str], is_hint: Callable[[str], bool]) -> None:
        self._code, self._marked, self._is_hint = code, marked, is_hint
        keys = (each for each in code.co_consts if type(each) is str and each.isidentifier())
        self._names = {*code.co_names, *code.co_freevars, *keys}
        for inner in (each for each in code.co_consts if type(each) is CodeType):
            self._names.update(inner.co_names if is_comprehension(inner) else ())
        # A package's modules and classes mostly only define such names, and are slow to parse.
        may_use = code.co_flags & inspect.CO_OPTIMIZED or frames.is_own_file(code.co_filename)
        self._is_hinted = bool(may_use) and any(map(is_hint, self._names))
        #: Those of its own variables that have had a mark in any call.
        self.variables: set[str] = set()
        #: For a generator: those of its latest call.
        self.arguments: Arguments | None = None
        self._statements: dict[int, Statement] | None = None
        self._lines: tuple[int, set[int]] = (-1, set())

    @property
    def is_concerned(self) -> bool:
        return self._is_hinted or not self._marked.isdisjoint(self._names)

    @property
    def statements(self) -> dict[int, Statement]:
        if self._statements is None:
            self._statements = statements_of(self._code) or {}
        return self._statements

    def lines(self) -> set[int]:
        if self._lines[0] != (count := len(self._marked) + len(self.variables)):
            concerned = {each for each in set(self.statements.values()) if self._concerns(each)}
            self._lines = count, {n for n, each in self.statements.items() if each in concerned}
        return self._lines[1]

    def _concerns(self, statement: Statement) -> bool:
        names = statement.names
        is_marked = not (self._marked.isdisjoint(names) and self.variables.isdisjoint(names))
        return is_marked or any(map(self._is_hint, names))


def is_comprehension(code: CodeType) -> bool:
    return code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
