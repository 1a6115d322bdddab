"""Finds the evaluations and saves in a loop's source that wait for a count to rise."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal, NamedTuple

from torch import nn

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead.conditions import Gauge, truth_of
from meshtrace.loop_checks.ahead.guarded import name_of
from meshtrace.loop_checks.ahead.members import UNKNOWN
from meshtrace.loop_checks.ahead.walk import Place, Spot

_EVALUATING = r"(\w*_)?(eval(uate|uation)?|validat(e|ion)|test|generate|predict)"
#: The names of the user's functions that evaluate, and of those in libraries.
_OWN_EVALUATIONS = re.compile(rf"{_EVALUATING}(_\w+)?")
_EVALUATIONS = re.compile(_EVALUATING)
_SAVES = re.compile(r"(async_)?save|save_(file|model|pretrained|checkpoint|state)")
_SAVE_NO_WEIGHTS = ("numpy", "PIL")


class Waiting(NamedTuple):
    """The code behind one test of a count."""

    #: None if it neither evaluates nor saves, at least on this rank.
    what: Literal["evaluation", "save"] | None
    source: str
    #: It comes when the first of these reaches its goal.
    gauges: Sequence[Gauge]
    counts_epochs: bool
    #: The lines of its calls, and the functions of the user's that these call.
    lines: Sequence[str]
    functions: Sequence[str] = ()


def function_of(code: CodeType) -> str:
    return f"{code.co_name} at {frames.source_name(code.co_filename, code.co_firstlineno)}"


class _Call(NamedTuple):
    node: ast.Call
    place: Place

    @property
    def name(self) -> str:
        return name_of(self.node.func) or ""

    @property
    def code(self) -> CodeType | None:
        """None unless it calls a function of the user's."""
        call = self.place.values.call_of(self.node, self.place.scope)
        return call.code if call else None


def waiting_in(spots: Sequence[Spot]) -> Iterator[Waiting]:
    """Code behind several such tests belongs to the outermost."""
    behind = dict[ast.AST, tuple[Spot, list[_Call]]]()
    for node, place in spots:
        if isinstance(node, ast.Call) and (gauges := _awaited(place)):
            for test in itertools.islice((e for e in place.tests if _reads(e, gauges)), 1):
                behind.setdefault(test.node, (test, []))[1].append(_Call(node, place))
    loops = (node for node, at in spots if isinstance(node, ast.For) and at.holds_the_line(node))
    outermost = [name_of(each.target) for each in itertools.islice(loops, 1)]
    for test, calls in behind.values():
        names = filter(None, map(name_of, ast.walk(test.node)))
        counts_epochs = any("epoch" in each or each in outermost for each in names)
        own = [each for each in calls if each.place.codes[0] is test.place.codes[0]]
        lines = [line for each in own for line in _lines_of(each)]
        functions = [function_of(e.code) for e in own if e.code and e.code.co_name != "forward"]
        waiting = Waiting(None, test.source, (), counts_epochs, lines, functions)
        yield waiting
        if call := next(filter(_evaluates, calls), None):
            yield waiting._replace(what="evaluation", gauges=_awaited(call.place))
        takes_a_state = any(each.name.endswith("state_dict") for each in calls)
        if call := next((e for e in calls if _saves(e, takes_a_state=takes_a_state)), None):
            yield waiting._replace(what="save", gauges=_awaited(call.place))


def _awaited(place: Place) -> list[Gauge]:
    """Return the gauges before a place that have never yet reached their goals."""
    holds, gauges, _ = place.when
    return [each for each in gauges if not holds and each.goal and each.now < each.goal]


def _reads(test: Spot, gauges: Sequence[Gauge]) -> bool:
    return any(each in gauges for each in truth_of(test.place.value_of(test.node)).gauges)


def _lines_of(call: _Call) -> Iterator[str]:
    for line in range(call.node.lineno, (call.node.end_lineno or 0) + 1):
        yield frames.source_name(call.place.codes[0].co_filename, line)


def _evaluates(call: _Call) -> bool:
    """``model.eval()`` is one such call, and Python's own ``eval`` is none."""
    node, place = call
    if issubclass(type(place.value_of(node.func)), nn.Module):
        names = (each.co_name for each in place.codes[: place.depth - 1])
        return not place.has_gradients or any(map(_OWN_EVALUATIONS.fullmatch, names))
    is_named = _EVALUATIONS.fullmatch(call.name) and ast.unparse(node.func) != "eval"
    return bool(is_named) and call.code is None


def _saves(call: _Call, *, takes_a_state: bool) -> bool:
    """The ``save`` of an object that is not known may be that of an image."""
    if not _SAVES.fullmatch(call.name) or call.code:
        return False
    if (function := call.place.value_of(call.node.func)) is UNKNOWN:
        return takes_a_state or call.name != "save"
    return not str(getattr(function, "__module__", "")).startswith(_SAVE_NO_WEIGHTS)
