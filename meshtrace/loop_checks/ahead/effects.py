"""Tells the code that may change how much memory a job needs from that which only logs or saves.

A statement has an effect if it calls code that is not read, or sets an attribute or an entry. So
has each one that gives a value to such a statement. Variables are told apart only by their names.
"""

import ast
import re
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from meshtrace.loop_checks.ahead.guarded import name_of, targets_of
from meshtrace.loop_checks.ahead.walk import Spot

#: The names of functions that are taken to have no effect: the user's, and then those not read.
_NOTING = re.compile(r"(?i)(\w*_)?(print0?|log|save)(_\w+)?")
_QUIET_CALLS = re.compile(
    _NOTING.pattern + r"|(\w+_)?(info|debug|warn(ing)?|write|flush|seed|exit|quit|state_dict)"
    r"|dump|open|pop|unlink|cudart|close|makedirs|mkdir|remove|rmtree|add_scalars?"
    r"|barrier|synchronize|tensor|all_reduce|broadcast"
    r"|set_(epoch|description|postfix)|\w*(memory_|profiler)\w*|empty_cache|collect|start|stop"
    r"|time|perf_counter|monotonic|now|append|get|format|join|item|range|enumerate"
    r"|min|max|abs|len|sum|round|int|float|str|cos|exp|sqrt|ceil|floor"
)
_RATE = r"(?<![a-z])(lr|learning_rate|momentum|weight_decay|betas)"
_OF_A_RATE = re.compile(rf"(?i).*({_RATE}|sched(uler)?s?(\[.*\])?\.step)")
_QUIET_SETTINGS = re.compile(rf"(?i).*({_RATE}|time|epoch)|should_\w+")
#: A float changes memory only by way of these, or of a comparison.
_SIZING = ("int", "round", "ceil", "floor")


class _Statement(NamedTuple):
    """A simple statement, or the first line of a compound one."""

    spot: Spot
    #: Its own expressions.
    parts: list[Spot]
    #: The functions of the user's that it calls.
    calls: set[CodeType]


class Effects:
    def __init__(self, spots: Sequence[Spot]) -> None:
        #: The names that are read with an effect, and those that also decide a size or a branch.
        self._read, self._sizing = set[str | None](), set[str | None]()
        #: The functions that have an effect, and those whose results have one.
        self._acting, self._asked = set[CodeType](), set[CodeType]()
        #: The statements that have an effect, with their parts. Tests are left out.
        self.spots: list[Spot] = []
        #: The tests that have been read. Those of loops decide only how long these run.
        self._tests: set[ast.AST] = {node.test for node, _ in spots if isinstance(node, ast.While)}
        waiting, count = _statements(spots), None
        while count != len(waiting):
            count, waiting = len(waiting), [each for each in waiting if not self._takes(each)]

    def reads(self, name: str, value: object) -> bool:
        """Return whether a variable is put to some effect."""
        return name in (self._sizing if type(value) is float else self._read)

    def _takes(self, statement: _Statement) -> bool:
        (node, place), parts, calls = statement
        numbers = [place.values.present(each, place.scope) for each in _sides(node)]
        number = next((each for each in numbers if type(each) is float), None)
        is_set = any(self._is_needed(each, number) for each in targets_of(node))
        is_asked = isinstance(node, ast.Return) and place.codes[0] in self._asked
        if not (is_set or is_asked or calls & self._acting or any(map(_acts, parts))):
            return False
        self._acting.add(place.codes[0])
        self._asked |= calls
        self._see_reads([each.node for each in parts], are_sizes=is_set and number is not None)
        for test in {each.node for each in place.tests} - self._tests:
            self._tests.add(test)
            self._see_reads(list(ast.walk(test)), are_sizes=False)
        self.spots += [] if isinstance(node, ast.If | ast.While) else [statement.spot, *parts]
        return True

    def _is_needed(self, target: ast.expr, number: float | None) -> bool:
        name = name_of(target) or ""
        if isinstance(target, ast.Name) or number is not None:
            return self.reads(name, number)
        return not _QUIET_SETTINGS.fullmatch(name)

    def _see_reads(self, parts: Sequence[ast.AST], *, are_sizes: bool) -> None:
        """A number in a text is only noted, and a remainder tells nothing of how high it is."""
        unused = [
            each for each in parts if isinstance(each, ast.JoinedStr) or _is_a_remainder(each)
        ]
        noted = {part for each in unused for part in ast.walk(each)}
        for node in (each for each in parts if each not in noted):
            if type(getattr(node, "ctx", None)) is ast.Load:
                self._read.add(name_of(node))
            if are_sizes or _is_sizing(node):
                self._sizing.update(map(name_of, ast.walk(node)))


def _statements(spots: Sequence[Spot]) -> list[_Statement]:
    """The spots of a function that is called lie between the parts of the calling statement."""
    found, latest = list[_Statement](), dict[tuple[CodeType, ...], _Statement]()
    running = {code for _, place in spots if place.line is not None for code in place.codes}
    for spot in spots:
        node, place = spot
        if any(_NOTING.fullmatch(each.co_name) for each in set(place.codes) - running):
            continue
        if isinstance(node, ast.stmt):
            found.append(own := _Statement(spot, [], set()))
            latest[place.codes] = own
        elif statement := latest.get(place.codes):
            statement.parts.append(spot)
            if isinstance(node, ast.Call) and (call := place.values.call_of(node, place.scope)):
                statement.calls.add(call.code)
    return found


def _sides(node: ast.AST) -> Sequence[ast.expr]:
    match node:
        case ast.Assign([target], value) | ast.AugAssign(target, _, value):
            return target, value
    return ()


def _acts(spot: Spot) -> bool:
    node, place = spot
    if not isinstance(node, ast.Call) or _QUIET_CALLS.fullmatch(name_of(node.func) or ""):
        return False
    is_read = place.values.call_of(node, place.scope) is not None
    return not (is_read or _OF_A_RATE.fullmatch(ast.unparse(node.func)))


def _is_a_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _is_sizing(node: ast.AST) -> bool:
    match node:
        case ast.Call(function, _, keywords):
            return name_of(function) in _SIZING or "scale_factor" in (e.arg for e in keywords)
    return isinstance(node, ast.Compare)
