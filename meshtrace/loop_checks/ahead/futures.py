"""What a test will give once the script's counts have risen.

``Values`` says whether a test may ever change. This says when, so it puts later numbers into the
test, and it reads the functions of trainers too.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
from torch import Tensor
from torch.utils.data import DataLoader

from meshtrace._torch import frames
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.conditions import COMPARISONS, SCALARS, Rising, is_number
from meshtrace.loop_checks.ahead.guarded import Guard, assigned_by, name_of, statements_in
from meshtrace.loop_checks.ahead.members import UNKNOWN, Call, Property, Scope
from meshtrace.loop_checks.ahead.values import ARITHMETIC

#: How many calls and variables deep a value is followed.
_MAX_DEPTH = 12
_PURE: Sequence[Callable[..., Any]] = (min, max, int, float, round, math.ceil, math.floor)
#: A rising count reaches a number that it is tested for, though it may not be tried at just that.
_REACHING: Mapping[type, Callable[[Any, Any], bool]] = {ast.Eq: operator.ge, ast.NotEq: operator.lt}
#: These pass on a value as it is. Ranks agree on a flag by putting it into a tensor.
_FUNCTIONS = ("tensor", "as_tensor", "bool", "int", "float")
_METHODS = ("item", "cuda", "cpu", "to", "float", "int", "any", "total_seconds")
Later = Callable[[ast.expr, Any], Any]


@dataclass(frozen=True)
class Future:
    #: It gets each number and flag that is looked up, and gives the one to take. A count that it
    #: has moved is ``Rising``.
    later: Later
    #: The function that is being read, unless it is running.
    _call: Call | None = None
    _depth: int = 0

    def inside(self, call: Call) -> "Future":
        return replace(self, _call=call, _depth=self._depth + 1)

    def passes(self, guards: Iterable[Guard], scope: Scope) -> bool | None:
        results = [(truth(self.of(each.test, scope)), each.holds) for each in guards]
        if any(found is (not wanted) for found, wanted in results):
            return False
        return None if any(found is None for found, _ in results) else True

    def of(self, node: ast.expr | None, scope: Scope) -> Any:
        try:
            return UNKNOWN if self._depth > _MAX_DEPTH else self._of(node, scope)
        except Exception:  # The objects are the user's, and any of them may refuse a look.
            return UNKNOWN

    def _of(self, node: ast.expr | None, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if self._call and name in self._call.code.co_varnames:
                return self._local(name, node.lineno, self._call)
            case ast.Name(name):
                # A loop may not have come to the line that sets it.
                return (
                    self._found(node, scope[name]) if name in scope else self.later(node, UNKNOWN)
                )
            case ast.Attribute(owner, name):
                found = members.attribute(self.of(owner, scope), name)
                if type(found) is Property:
                    return self._result(found.getter, (), {})
                return self._found(node, found)
            case ast.NamedExpr(_, only) | ast.List([only]):
                return self.of(only, scope)
            case ast.Subscript(owner, ast.Constant(0)) if self._is_carried(self.of(owner, scope)):
                return self.of(owner, scope)
            case ast.Subscript(owner, key):
                return self._found(node, members.item(self.of(owner, scope), self.of(key, scope)))
            case ast.UnaryOp(ast.USub(), operand):
                return calculated(operator.neg, self.of(operand, scope))
            case ast.UnaryOp(ast.Not(), operand):
                holds = truth(self.of(operand, scope))
                return UNKNOWN if holds is None else not holds
            case ast.BoolOp(op, parts):
                return _decided([self.of(each, scope) for each in parts], isinstance(op, ast.Or))
            case ast.IfExp(test, body, orelse):
                holds = truth(self.of(test, scope))
                return UNKNOWN if holds is None else self.of(body if holds else orelse, scope)
            case ast.Compare(left, ops, others):
                values = [self.of(each, scope) for each in (left, *others)]
                return _decided(list(map(_compared, values, ops, values[1:])), False)
            case ast.BinOp(left, op, right):
                first, second = self.of(left, scope), self.of(right, scope)
                if isinstance(op, ast.Mod) and type(first) is Rising:
                    return 0  # It will be, soon enough.
                return calculated(ARITHMETIC[type(op)], first, second)
            case ast.Call():
                return self._called(node, scope)
        return UNKNOWN

    def _found(self, node: ast.expr, value: Any) -> Any:
        value = int(value) if issubclass(type(value), numpy.integer) else value
        return self.later(node, value) if type(value) in (int, float, bool, Tensor) else value

    def _is_carried(self, value: Any) -> bool:
        """Return whether a tensor is sure to give it back. Ranks may add up a number."""
        return type(value) is bool

    def _local(self, name: str, line: int, call: Call) -> Any:
        """Return a variable's value at a line. In a loop, a later line may have set it too."""
        inner, value = self.inside(call), call.scope[name]
        for node, guards, loops in statements_in(call.body):
            if name in (assigned := assigned_by(node)) and (loops or (node.end_lineno or 0) < line):
                runs = None if loops else inner.passes(guards, call.scope)
                if runs is not False:
                    value = inner.of(assigned[name], call.scope) if runs else UNKNOWN
        return value

    def _called(self, node: ast.Call, scope: Scope) -> Any:
        args = [self.of(each, scope) for each in node.args]
        match node.func:
            case ast.Attribute(owner, name) if name in _METHODS and self._is_carried(
                value := self.of(owner, scope)
            ):
                return value
            case function if name_of(function) in _FUNCTIONS and args and self._is_carried(args[0]):
                return args[0]
            case ast.Name("len") if issubclass(type(args[0]), DataLoader):
                return len(args[0])
            case ast.Name("len"):
                if type(own := members.attribute(args[0], "__len__")) is not type(list.__len__):
                    return self._result(own, (), {})
                return self._found(node, int(members.length(args[0])))
            case ast.Name(name) | ast.Attribute(ast.Name("math"), name) if pure := [
                each for each in _PURE if each.__name__ == name
            ]:
                return calculated(pure[0], *args)
            case ast.Name("getattr"):
                return self._found(node, members.attribute(*args[:2]))
            case ast.Attribute(owner, "get") if type(items := self.of(owner, scope)) is dict:
                return self._found(node, items.get(*args))
        keywords = {each.arg: self.of(each.value, scope) for each in node.keywords if each.arg}
        return self._result(self.of(node.func, scope), args, keywords)

    def _result(self, function: Any, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
        """Return what a function returns, if all the ways that it may take agree."""
        if not (call := members.bound(function, args, keywords, is_read=frames.is_user_file)):
            return UNKNOWN
        inner, results = self.inside(call), list[Any]()
        for node, guards, loops in statements_in(call.body):
            if isinstance(node, ast.Return):
                if (runs := inner.passes(guards, call.scope)) is not False:
                    results.append(inner.of(node.value, call.scope))
                if runs and not loops:
                    return results[0] if all(each is results[0] for each in results) else UNKNOWN
        return UNKNOWN


def truth(value: Any) -> bool | None:
    return bool(value) if type(value) in SCALARS or is_number(value) else None


def _decided(values: Sequence[Any], by: bool) -> Any:
    """Return the value of an ``or``, which is decided by a true part, or else of an ``and``."""
    truths = list(map(truth, values))
    if by in truths:
        return by if None in truths[: truths.index(by)] else values[truths.index(by)]
    return UNKNOWN if None in truths else values[-1]


def _compared(left: Any, op: ast.cmpop, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        return (
            UNKNOWN
            if left is UNKNOWN or right is UNKNOWN
            else (left is right) == (type(op) is ast.Is)
        )
    if truth(left) is None or truth(right) is None or type(op) not in COMPARISONS:
        return UNKNOWN
    if type(op) in _REACHING and Rising in (type(left), type(right)):
        count, goal = (left, right) if type(left) is Rising else (right, left)
        if is_number(goal) and goal >= 0:  # A limit of -1 is none.
            return _REACHING[type(op)](count, goal)
    try:
        return COMPARISONS[type(op)](left, right)
    except TypeError:
        return UNKNOWN


def calculated(function: Callable[..., Any], *values: Any) -> Any:
    if not all(is_number(each) or type(each) is bool for each in values):
        return UNKNOWN
    result = function(*values)
    return Rising(result) if type(result) is int and Rising in map(type, values) else result
