"""One call of a function that is followed: its marked variables, and what its statements do."""

import ast
import builtins
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Mapping
from types import CodeType
from typing import Any, Protocol

import torch.distributed as dist

from meshtrace._torch import frames
from meshtrace.tracing.following.calls import Evaluator
from meshtrace.tracing.following.decisions import EVERY_RANK, RankSet
from meshtrace.tracing.following.expressions import Arguments
from meshtrace.tracing.following.functions import Follower
from meshtrace.tracing.following.syntax import (
    Position,
    Statement,
    position_of,
)
from meshtrace.tracing.following.values import (
    OPAQUE,
    UNKNOWN,
    PerRank,
    as_tuple,
    computed,
    is_a,
    is_marked,
    item,
    kept,
    matches,
    merged,
    on_each_rank,
    own,
    truth,
)

#: A statement is worked out so many times in a step, or once for each rank if those are more.
_MIN_VISITS = 256
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


class Activation(Protocol):
    """A function that Python is running, or that Dynamo is stepping through."""

    code: CodeType
    globals: dict[str, Any]

    def variables(self) -> Mapping[str, Any]: ...

    def callers(self) -> tuple[Hashable, list["Scope"]]:
        """Return a key for the calls that have led here, and those of them that are followed."""


class Scope:
    def __init__(self, follower: Follower, activation: Activation) -> None:
        self._follower, self._activation, self._code = follower, activation, activation.code
        self.marks, self.sources = follower.marks, follower.sources
        # A package cuts shards by the rank all the time, and is taken to get their sizes right.
        self.notes_losses = follower.notes_losses and frames.is_own_file(self._code.co_filename)
        self.function = follower.function(activation.code)
        is_function = self._code.co_flags & inspect.CO_OPTIMIZED
        self._locals = (
            set(self._code.co_varnames) - set(self._code.co_cellvars) if is_function else ()
        )
        self.own_marks: dict[str, Any] = {}
        self.results: dict[Position, Any] = {}
        #: The statement that is running, if it is to be worked out, and its variables before it.
        self.statement: Statement | None = None
        self._before: Mapping[str, Any] = {}
        self._old_value: Any = UNKNOWN
        #: For each ``if`` on the rank: the lines after it, and the ranks that run them as this one.
        self._branches: dict[ast.AST, tuple[range, RankSet]] = {}
        self._has_skipped = False
        self.line = 0
        self.returned: Any = UNKNOWN

    def go_to(self, line: int) -> None:
        """Work out the statement that has just ended, and note the one on this line."""
        statement = self.function.statements.get(line)
        if statement is not self.statement:
            self.finish()
            self.line = line
            assigns = statement and isinstance(statement.node, _ASSIGNMENTS)
            if line in self.function.lines() or (assigns and self.ranks_here() != EVERY_RANK):
                self.begin(line)

    @property
    def source(self) -> str:
        return frames.source_name(self._code.co_filename, self.line)

    @property
    def is_idle(self) -> bool:
        return self.statement is None and not self._branches

    def begin(self, line: int) -> None:
        if self.statement is not None:
            return
        if (statement := self.function.statements.get(line)) is None:
            self._follower.decisions.give_up(frames.source_name(self._code.co_filename, line))
            return
        self._follower.visits[statement] += 1
        if self._follower.visits[statement] <= max(_MIN_VISITS, self._follower.world):
            variables = self._activation.variables()
            self._before = {
                name: variables[name] for name in statement.variables & variables.keys()
            }
            self.statement, self.line = statement, line
            if isinstance(node := statement.node, ast.AugAssign):
                self._old_value = self._guessed(operator.methodcaller("value", node.target))

    def finish(self) -> None:
        if (statement := self.statement) is None:
            return
        evaluator, first = Evaluator(self), statement.node
        try:
            self._run(evaluator, first)
            for node in statement.rest:  # As in ``if rank == 0: log()``.
                self.line, is_body = node.lineno, node in getattr(first, "body", ())
                if not (is_body and self._has_skipped):
                    self._run(evaluator, node)
        finally:
            self.statement, self._before, self._old_value = None, {}, UNKNOWN
            self.results.clear()

    def arguments_at(self, position: Position) -> Arguments | None:
        """Return the arguments of the call that the running statement is making."""
        if self.statement is None or (call := self.statement.calls.get(position)) is None:
            return None
        return self._guessed(lambda evaluator: evaluator.arguments(call))

    def look_ahead(self) -> None:
        """Work out the running statement's calls, since a generator that it made is starting."""
        for call in self.statement.calls.values() if self.statement else ():
            self._guessed(operator.methodcaller("value", call))

    def take(self, given: Arguments) -> None:
        """Mark the parameters that get marked arguments. A method's or a wrapper's are one off."""
        code, variables = self._code, self._activation.variables()
        count, has_rest = code.co_argcount, bool(code.co_flags & inspect.CO_VARARGS)
        named = code.co_varnames[: count + code.co_kwonlyargcount]
        rest = variables.get(code.co_varnames[len(named)]) if has_rest else ()
        rest = list(rest) if type(rest) is tuple else []
        slots = [*(variables.get(name, UNKNOWN) for name in named[:count]), *rest]

        def fit(shift: int) -> int:
            pairs = list(zip(given.positional, slots[shift:], strict=False))
            return sum(own(a) is b or (is_marked(a) and matches(a, b)) for a, b in pairs)

        is_method = named[:1] in (("self",), ("cls",))
        shift = max((1, 0) if is_method else (0, 1), key=fit)
        for index, value in enumerate(given.positional, shift):
            if is_marked(value) and index < len(slots) and matches(value, slots[index]):
                if index < count:
                    self.bind(named[index], value)
                else:
                    rest[index - count] = value
        if any(map(is_marked, rest)):
            self.bind(code.co_varnames[len(named)], on_each_rank(as_tuple, *map(kept, rest)))
        for name, value in ((n, v) for n, v in given.keywords.items() if is_marked(v)):
            if name in named:
                self.bind(name, value)
            elif code.co_flags & inspect.CO_VARKEYWORDS:
                self.marks.put(name, value, dict)
                self.function.variables.add(code.co_varnames[len(named) + has_rest])

    def variable(self, name: str) -> Any:
        names = self._activation.globals
        if name in self._locals:
            live, mark = self._before.get(name, UNKNOWN), self.own_marks.get(name)
            return mark if mark is not None and matches(mark, live) else live
        is_cell = name in (*self._code.co_cellvars, *self._code.co_freevars)
        outer = UNKNOWN if is_cell else names.get(name, vars(builtins).get(name, UNKNOWN))
        return self.marks.get(name, self._before.get(name, outer), *self._owner(is_cell=is_cell))

    def _owner(self, *, is_cell: bool) -> tuple[type, int]:
        if is_cell:
            return types.CellType, hash(self._code.co_filename)
        is_class = (
            self._code.co_name != "<module>" and not self._code.co_flags & inspect.CO_OPTIMIZED
        )
        return (object, 0) if is_class else (types.ModuleType, id(self._activation.globals))

    def bind(self, name: str, value: Any) -> None:
        if name not in self._locals:
            is_cell = name in (*self._code.co_cellvars, *self._code.co_freevars)
            self.marks.put(name, value, *self._owner(is_cell=is_cell))
        elif is_marked(value):
            self.own_marks[name] = value
            self.function.variables.add(name)
        else:
            self.own_marks.pop(name, None)

    def keep_for(self, generator: CodeType, given: Arguments) -> None:
        values = [kept(each) for each in given.positional]
        keywords = {name: each for name, each in given.keywords.items() if is_marked(each)}
        self._follower.function(generator).arguments = Arguments(values, keywords)

    def ranks_here(self) -> RankSet:
        """Return the ranks that the function's own tests would let get to the running line."""
        ranks = EVERY_RANK
        for lines, alike in self._branches.values():
            ranks &= alike if self.line in lines else EVERY_RANK
        return ranks

    def decide(self, node: ast.expr, sets: Mapping[Hashable, RankSet] | None, by: RankSet) -> None:
        decisions, file = self._follower.decisions, self._code.co_filename
        source = frames.source_name(file, getattr(node, "lineno", self.line))
        if sets is None:
            decisions.give_up(source)
            return
        path, callers = self._activation.callers()
        for scope in (self, *callers):
            by &= scope.ranks_here()
        if not sets.get(UNKNOWN, 0) >> self._follower.rank & 1:
            # An earlier test has set those ranks apart, and one of them works this out for itself.
            sets = {outcome: ranks for outcome, ranks in sets.items() if outcome is not UNKNOWN}
        decisions.add((file, position_of(node), path), source, sets, by)

    def _guessed(self, work: Callable[[Evaluator], Any]) -> Any:
        evaluator = Evaluator(self)
        with evaluator.on(EVERY_RANK, has_run=False):
            return work(evaluator)

    def _run(self, evaluator: Evaluator, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                self._assign(evaluator, targets, evaluator.value(value), self.ranks_here())
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(evaluator, [target], evaluator.value(value), self.ranks_here())
            case ast.AugAssign(target, op, value):
                old = self.variable(target.id) if isinstance(target, ast.Name) else self._old_value
                new = evaluator.combined(value, op, old, evaluator.value(value))
                self._assign(evaluator, [target], new, self.ranks_here())
            case ast.Return(value):
                self.returned = evaluator.value(value)
            case ast.Assert() if not frames.is_own_file(self._code.co_filename):
                pass  # A package checks its own arithmetic.
            case ast.If(test) | ast.While(test) | ast.Assert(test):
                evaluator.test(test, value := evaluator.value(test))
                self._has_skipped = truth(own(value)) is False
                self._branches.pop(node, None)
                if type(value) is PerRank and isinstance(node, ast.If):
                    self._branch(evaluator, node, value)
            case ast.For(target, items):
                self._turn(evaluator, target, items)
            case ast.Match(subject, cases):
                self._match(evaluator, subject, cases)
            case ast.ImportFrom(_, names):
                variables = self._activation.variables()
                for each in names:
                    name = each.asname or each.name
                    live = variables.get(name, UNKNOWN)
                    self.bind(name, self.marks.get(each.name, live, types.ModuleType))
            case ast.With(items):
                for one in items:
                    evaluator.value(one.context_expr)
            case ast.Expr(value):
                evaluator.value(value)

    def _assign(
        self, evaluator: Evaluator, targets: list[ast.expr], value: Any, by: RankSet
    ) -> None:
        """Assign a value on these ranks. The others keep theirs."""
        follower = self._follower
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                for index, each in enumerate(target.elts):
                    part = value if value is OPAQUE else on_each_rank(item, value, index)
                    self._assign(evaluator, [each], part, by)
                continue
            new = value
            if by != EVERY_RANK and _is_a_group(value):
                # Each rank keeps its own group there, which only that rank can see.
                if not by >> follower.rank & 1:
                    continue
            elif by != EVERY_RANK:
                old = self._guessed(lambda guess: guess.value(target))  # noqa: B023
                new = merged(by, value, old, rank=follower.rank, world=follower.world)
            match target:
                case ast.Name(name):
                    self.bind(name, new)
                case ast.Attribute(inner, name):
                    owner = evaluator.value(inner)
                    if is_a(owner, types.ModuleType):
                        self.marks.put(name, new, types.ModuleType, id(vars(owner)))
                    elif owner is UNKNOWN or is_marked(owner) or is_a(owner, type):
                        self.marks.put(name, new)
                    else:
                        self.marks.put(name, new, type(owner), id(owner))
                case ast.Subscript(inner, key) if type(name := evaluator.value(key)) is str:
                    self.marks.put(name, new, dict, id(evaluator.value(inner)))
                case _:
                    evaluator.lose(target, value)

    def _branch(self, evaluator: Evaluator, node: ast.If, condition: PerRank) -> None:
        """Note which ranks go this rank's way, and make the assignments of those that do not."""
        taken, here = truth(condition.own), self.ranks_here()
        last = node.end_lineno or node.lineno
        for outcome, block in ((True, node.body), (False, node.orelse)):
            ranks = here & condition.truths.get(outcome, 0)
            if ranks and outcome is not taken and taken is not UNKNOWN:
                if block and isinstance(block[-1], ast.Return | ast.Raise):
                    last = max(self.function.statements)
                with evaluator.on(ranks, has_run=False):
                    self._guess_at(evaluator, block, ranks)
        lines = range(node.body[0].lineno, last + 1)
        self._branches[node] = (lines, condition.truths[taken])

    def _guess_at(self, evaluator: Evaluator, block: list[ast.stmt], ranks: RankSet) -> None:
        """Make the assignments of a block that other ranks run."""
        self._before = self._activation.variables()
        for node in block:
            if isinstance(node, ast.Assign):
                self._assign(evaluator, node.targets, evaluator.value(node.value), ranks)
            elif isinstance(node, ast.If):
                test = evaluator.value(node.test)
                sets = test.truths if type(test) is PerRank else {truth(test): ranks}
                for outcome, inner in ((True, node.body), (False, node.orelse)):
                    if some := ranks & sets.get(outcome, 0):
                        self._guess_at(evaluator, inner, some)

    def _turn(self, evaluator: Evaluator, target: ast.expr, items: ast.expr) -> None:
        """Start a turn of a loop, whose items may differ by rank."""
        given, value = evaluator.value(items), UNKNOWN
        if type(given) is PerRank and is_a(given.own, (list, tuple, range)):
            evaluator.steer(items, on_each_rank(len, given))
            live = self._activation.variables().get(getattr(target, "id", ""), UNKNOWN)
            value = on_each_rank(item, given, computed(type(given.own).index, given.own, live))
        self._assign(evaluator, [target], value, EVERY_RANK)

    def _match(self, evaluator: Evaluator, subject: ast.expr, cases: list[ast.match_case]) -> None:
        value = evaluator.value(subject)
        for case in cases if is_marked(value) else ():
            for pattern in ast.walk(case.pattern):
                if isinstance(pattern, ast.MatchValue):
                    same = evaluator.combined(
                        subject, ast.Eq(), value, evaluator.value(pattern.value)
                    )
                    evaluator.test(pattern.value, same)
            evaluator.steer(subject, value)
            if case.guard or not isinstance(
                case.pattern, ast.MatchValue | ast.MatchOr | ast.MatchAs
            ):
                evaluator.test(subject, OPAQUE)


def _is_a_group(value: object) -> bool:
    return is_a(value, dist.ProcessGroup) or value is dist.GroupMember.NON_GROUP_MEMBER
