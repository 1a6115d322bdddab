"""The running loops, and the tests by which the script leaves each. Those of trainers count too."""

import ast
import copy
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace.capture.variables import attributes, variables
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.futures import Future, Later, truth
from meshtrace.loop_checks.ahead.guarded import (
    Guard,
    Guarded,
    Loop,
    added_by,
    assigned_by,
    name_of,
    statements_in,
)
from meshtrace.loop_checks.ahead.members import UNKNOWN, Call, Scope
from meshtrace.loop_checks.ahead.paces import Key, for_loops
from meshtrace.tracing.following.syntax import body_of
from meshtrace.tracing.later.leaving import position_of

#: A longer list holds data, and no callbacks.
_MAX_CALLBACKS = 64
_EXIT = re.compile(r"(sys\.|os\._)?exit|quit|SystemExit")
#: When a statement of a loop is run next: whether that is only in the next round, and its place.
Order = tuple[bool, int, int]
#: It gets a count where it is looked up, and its value now, and gives a later one.
Move = Callable[[ast.expr, int], int]


class Stop(NamedTuple):
    """The script leaves a loop once all these tests come out as they say."""

    guards: Sequence[Guard]
    scope: Scope
    order: Order
    #: The number of the innermost running loop that it lies in.
    depth: int


class Counter(NamedTuple):
    """A name that gets a new value in each round of a loop, but not in the loops inside."""

    order: Order
    gain: int


class RunningLoop(NamedTuple):
    #: It tells the loop from others, and from itself when it is called from elsewhere.
    site: tuple[Sequence[Hashable], Hashable]
    stops: list[Stop]
    counters: Mapping[str, Counter]
    #: None for a ``while`` loop.
    key: Key | None = None
    #: None if it has no source.
    node: Loop | None = None

    @property
    def frame(self) -> int:
        """The number of its function among the running ones."""
        return len(self.site[0])


class _Setting(NamedTuple):
    """A statement that sets a flag."""

    value: ast.expr | None
    guards: Sequence[Guard]
    scope: Scope
    #: Its function, unless that is running.
    call: Call | None = None
    #: What it adds, if it is a ``+=``.
    gain: ast.expr | None = None


class Stops:
    """It holds the running functions' variables, and so must not outlive the step."""

    def __init__(self, running: Sequence[FrameType]) -> None:
        """The outermost frame comes first."""
        self.running = running
        self._scopes = [ChainMap(dict(frames.variables_of(e)), e.f_globals) for e in running]
        #: The outermost first.
        self.loops: list[RunningLoop] = []
        #: The names that these loops assign, and those of them that start again in some round.
        self.changing, self.reset = set[str](), set[str]()
        self._settings: dict[str, list[_Setting]] = {}
        self._with_methods = set[str]()
        self._kind: Callable[[Later], Future] = Future
        for frame, scope in zip(running, self._scopes, strict=True):
            self._read(frame, scope)

    def _read(self, frame: FrameType, scope: Scope) -> None:
        code, line, first = frame.f_code, frame.f_lineno, len(self.loops)
        callers = tuple(map(position_of, self.running[: self.running.index(frame)]))

        def order(node: ast.stmt) -> Order:
            place = node.lineno, node.col_offset
            return place <= (line, position_of(frame)[2] or 0), *place

        statements = _statements_of(code)
        around = [e.node for e in statements if isinstance(e.node, Loop) and _runs(e.node, line)]
        if not around:  # It may be a comprehension, or have no source.
            self.loops += (RunningLoop((callers, e), [], {}, e) for e in for_loops(frame))
        for depth, loop in enumerate(around):
            own = (e.node for e in statements if e.loops and e.loops[-1] is loop)
            steps = (e for e in (loop, *own) if e is loop or isinstance(e, ast.AugAssign))
            counters = {n: Counter(order(e), _gain_of(e)) for e in steps for n in assigned_by(e)}
            if isinstance(loop, ast.While):
                stop = Stop([Guard(loop.test, False)], scope, order(loop), len(self.loops))
                self.loops.append(RunningLoop((callers, loop), [stop], counters, None, loop))
            else:
                key = code, sum(isinstance(each, ast.For) for each in around[:depth])
                self.loops.append(RunningLoop((callers, loop), [], counters, key, loop))
        for node, guards, loops in statements:
            shared = [each for each in loops if each in around]
            # The tests around the running loop have been passed.
            passed = next((e.guards for e in statements if shared and e.node is shared[-1]), ())
            guards = guards[len(passed) :]
            for name, value in assigned_by(node).items() if shared or first else ():
                gain = added_by(node)
                self._settings.setdefault(name, []).append(
                    _Setting(value, guards, scope, None, gain)
                )
                self.changing.add(name)
                is_a_start = value and any(name in e.counters for e in self.loops[first:])
                if is_a_start or isinstance(node, ast.For) or isinstance(value, ast.Constant):
                    self.reset.add(name)
            stop = Stop(guards, scope, order(node), first + len(shared) - 1)
            if not (guards or shared == list(loops) == around[: len(loops)]):
                continue  # A loop that is not running decides.
            if isinstance(node, ast.Break) and loops and loops[-1] in around:
                for depth in _left_by_break(stop, around, len(shared) - 1):
                    self.loops[first + depth].stops.append(stop)
            elif isinstance(node, ast.Return) and shared:
                self.loops[first].stops.append(stop)
            elif (shared or first) and _ends_the_script(node):
                self.loops[0].stops.append(stop)

    def read_by(self, kind: Callable[[Later], Future]) -> "Stops":
        """Return the same loops, with another reader for their tests."""
        (other := copy.copy(self))._kind = kind
        return other

    def added_to(self, name: str | None) -> tuple[ast.expr, Scope] | None:
        """Return what the loops add to a variable, if they change it in no other way."""
        match self._settings.get(name or ""):
            case [_Setting(scope=scope, gain=ast.expr() as gain)]:
                return gain, scope
        return None

    def is_taken(self, stop: Stop, move: Move) -> bool:
        """Return whether a loop is sure to be left there, once the counts have moved."""
        return bool(self._future(move).passes(stop.guards, stop.scope))

    def _future(self, move: Move, flags: frozenset[str] = frozenset()) -> Future:
        """``flags`` are those that are being worked out, which keep their values meanwhile."""

        def later(node: ast.expr, value: Any) -> Any:
            name = name_of(node)
            if type(value) is int:
                return move(node, value)
            if name is None or name in flags:
                return value
            if type(value) is bool and self._is_flipped(name, value, move, flags | {name}):
                return not value
            is_settled = all(
                isinstance(e.value, ast.Constant) for e in self._settings.get(name, ())
            )
            return (
                value if is_settled or name not in self.changing else self._anew(name, move, flags)
            )

        return self._kind(later)

    def _anew(self, name: str, move: Move, flags: frozenset[str]) -> Any:
        """A variable that the loop works out in one place is worked out again."""
        match self._settings[name]:
            case [_Setting(value, guards, scope, None)]:
                future = self._future(move, flags | {name})
                return future.of(value, scope) if future.passes(guards, scope) else UNKNOWN
        return UNKNOWN

    def _is_flipped(self, name: str, value: bool, move: Move, flags: frozenset[str]) -> bool:
        """Return whether some statement will give a flag the other value, but not yet."""

        def flips(setting: _Setting, future: Future) -> bool:
            future = future.inside(setting.call) if setting.call else future
            runs = future.passes(setting.guards, setting.scope)
            return bool(runs) and truth(future.of(setting.value, setting.scope)) is (not value)

        if name not in self._with_methods:
            self._with_methods.add(name)
            self._settings.setdefault(name, []).extend(self._in_methods(name))
        then, now = self._future(move, flags), Future(lambda node, value: value)
        return any(flips(each, then) and not flips(each, now) for each in self._settings[name])

    def _in_methods(self, name: str) -> Iterator[_Setting]:
        """A callback's arguments are taken to be the trainer's variables of the same names."""
        for function, code in (each for each in self._functions if name in each[1].co_names):
            names = code.co_varnames[type(function) is MethodType : code.co_argcount]
            given = {each: self._variable(each) for each in names}
            call = members.bound(function, (), given, is_read=frames.is_user_file)
            for node, guards, _ in statements_in(call.body) if call else ():
                if call and name in (assigned := assigned_by(node)):
                    yield _Setting(assigned[name], guards, call.scope, call)

    def _variable(self, name: str) -> Any:
        for scope in reversed(self._scopes):
            if name in (own := {**attributes(scope.get("self")), **scope.maps[0]}):
                return own[name]
        return UNKNOWN

    @cached_property
    def _functions(self) -> list[tuple[Any, CodeType]]:
        """Those that the running functions' variables lead to, with their objects' methods."""
        values = [each.value for each in variables(running=self.running)]
        lists = [e for e in values if type(e) in (list, tuple) and len(e) <= _MAX_CALLBACKS]
        found: list[tuple[Any, CodeType]] = []
        for value in {id(e): e for own in (values, *lists) for e in own}.values():
            if type(value) is FunctionType:
                found.append((value, value.__code__))
            elif attributes(value) or frames.is_user_class(type(value)):
                methods = {
                    n: e for kind in type(value).__mro__[::-1] for n, e in vars(kind).items()
                }
                own = (each for each in methods.values() if type(each) is FunctionType)
                found += ((MethodType(each, value), each.__code__) for each in own)
        return found


def _left_by_break(stop: Stop, around: Sequence[Loop], depth: int) -> Iterator[int]:
    """A ``break`` that follows a loop's ``else: continue`` passes on that loop's own breaks."""

    def passes_on(depth: int) -> bool:
        last = [each.orelse[-1] for each in around[depth : depth + 1] if each.orelse]
        return any(isinstance(each, ast.Continue) for each in last)

    if stop.guards or not passes_on(depth + 1):
        yield depth
        while depth and passes_on(depth):
            yield (depth := depth - 1)


def _gain_of(node: ast.stmt) -> int:
    match node:
        case ast.AugAssign(_, op, amount):
            size = amount.value if isinstance(amount, ast.Constant) else 1
            return (size if type(size) is int and size else 1) * (-1 if type(op) is ast.Sub else 1)
    return 1


@cache
def _statements_of(code: CodeType) -> list[Guarded]:
    return list(statements_in(body_of(code) or ()))


def _runs(loop: Loop, line: int) -> bool:
    return loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or 0)


def _ends_the_script(node: ast.stmt) -> bool:
    match node:
        case ast.Expr(ast.Call(called)) | ast.Raise(ast.Call(called) | (ast.Name() as called)):
            return bool(_EXIT.fullmatch(ast.unparse(called)))
    return False
