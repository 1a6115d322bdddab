"""What an expression of the script's stands for now, as far as looking things up can tell."""

import ast
import functools
import operator
import re
from argparse import Namespace
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from meshtrace._torch import wrappers
from meshtrace.loop_checks.ahead import members
from meshtrace.loop_checks.ahead.conditions import (
    ALWAYS,
    SCALARS,
    UNSURE,
    Condition,
    Count,
    Gauge,
    Remainder,
    Rising,
    Varying,
    compared,
    is_number,
    truth_of,
)
from meshtrace.loop_checks.ahead.members import UNKNOWN, Call, Property, Scope
from meshtrace.tracing.following.syntax import position_of

#: How many calls deep an expression is followed, and how many entries of a dict.
_MAX_DEPTH, MAX_ENTRIES = 3, 32
#: The counts that a library may keep.
_STEP = re.compile(r"(global_|current_)?step|global_steps")
_EPOCH = re.compile(r"(current_|last_)?epoch")
ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base**power if 0 <= power <= 64 else UNKNOWN,
}


@dataclass
class Values:
    #: How many steps are done.
    step: int
    #: The names and quoted keys that the loop assigns, each with the kind of count it would be.
    changing: dict[str, type[int]] = field(default_factory=dict)
    #: For each running function: the arguments that its caller's code gives it.
    arguments: dict[CodeType, Scope] = field(default_factory=dict)
    #: For a variable of the module's: its value now, and the one to take in its place.
    replaced: Mapping[str, tuple[object, object]] = field(default_factory=dict)
    _depth: int = 0

    def of(self, node: ast.AST | None, scope: Scope) -> Any:
        try:
            return self._of(node, scope)
        except Exception:  # The objects are the user's, and any of them may refuse a look.
            return UNKNOWN

    def present(self, node: ast.AST, scope: Scope) -> Any:
        """Return an expression's value in this step, even if the loop changes it."""
        return replace(self, changing={}).of(node, scope)

    def _of(self, node: ast.AST | None, scope: Scope) -> Any:
        of = functools.partial(self.of, scope=scope)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                value = scope.get(name, UNKNOWN)
                now, later = self.replaced.get(name, (value, value))
                return self._as_it_changes(name, later if value is now else value)
            case ast.Attribute(owner, name):
                return self._as_it_changes(name, self._attribute(of(owner), name))
            case ast.Subscript(owner, key):
                index = of(key)
                return self._entry(members.item(of(owner), index), index)
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                return tuple(map(of, parts))
            case ast.UnaryOp(ast.USub(), operand):
                return _calculated(operator.sub, 0, of(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return ~truth_of(of(operand))
            case ast.BoolOp(op, parts):
                combine = operator.and_ if isinstance(op, ast.And) else operator.or_
                return functools.reduce(combine, map(truth_of, map(of, parts)))
            case ast.Compare():
                return self._compared(node, scope)
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
                first, second = of(left), of(right)
                if isinstance(op, ast.Mod) and issubclass(type(first), Count):
                    period = second if is_number(second) else None
                    return Remainder(Gauge(position_of(node), first, period, is_periodic=True))
                return _calculated(ARITHMETIC[type(op)], first, second)
            case ast.Call():
                return self._called(node, scope)
        return UNKNOWN

    def _as_it_changes(self, name: str, value: Any) -> Any:
        """What a changing flag is now says nothing of later steps."""
        if _STEP.fullmatch(name) or _EPOCH.fullmatch(name):
            guess = self.step if _STEP.fullmatch(name) else 0
            value = guess if value is UNKNOWN else value
            return self.changing.get(name, Rising)(value) if type(value) is int else value
        if name not in self.changing or type(value) not in SCALARS:
            return value
        if type(value) is str:
            return Varying(value)
        return self.changing[name](value) if type(value) is int else UNKNOWN

    def _entry(self, value: Any, key: object) -> Any:
        return self._as_it_changes(repr(key), value) if type(key) is str else value

    def _attribute(self, owner: Any, name: str) -> Any:
        found = members.attribute(owner, name)
        return self._result(members.bound(found.getter)) if type(found) is Property else found

    def _compared(self, node: ast.Compare, scope: Scope) -> Condition:
        """An object that is not None, or a key that is in its dict, is taken to stay so.

        That makes the body of ``if cache is None: cache = []`` dead.
        """
        values, whole = [self.of(each, scope) for each in (node.left, *node.comparators)], ALWAYS
        for number, (left, op, right) in enumerate(zip(values, node.ops, values[1:], strict=False)):
            if isinstance(op, ast.Is | ast.IsNot) and right is None and left is not UNKNOWN:
                part = truth_of((left is None) == isinstance(op, ast.Is))
            elif isinstance(op, ast.In | ast.NotIn):
                part = _is_among(left, right, position_of(node))
                part = part if isinstance(op, ast.In) else ~part
            else:
                part = compared(left, op, right, (position_of(node), number))
            whole &= part
        return whole

    def _called(self, node: ast.Call, scope: Scope) -> Any:
        match node.func, node.args:
            case ast.Name("len"), [given]:
                items = self.of(given, scope)
                own = members.bound(members.attribute(items, "__len__"))
                return self._result(own) if own else members.length(items)
            case ast.Name("int"), [given]:
                return _calculated(lambda number, _: int(number), self.of(given, scope), 0)
            case ast.Name("min" | "max" as name), [first, second]:
                bound = min if name == "min" else max
                return _calculated(bound, self.of(first, scope), self.of(second, scope))
            case ast.Name("list" | "tuple" | "sorted"), [given]:
                return self.of(given, scope)
            case ast.Name("getattr"), [owner, key, *default] if (
                type(name := self.of(key, scope)) is str
            ):
                found = self.of(ast.Attribute(owner, name), scope)
                is_missing = type(value := self.of(owner, scope)) is Namespace and name not in value
                return self.of(default[0], scope) if is_missing and default else found
            case ast.Name("hasattr"), [owner, ast.Constant(str(name))]:
                return members.attribute(self.of(owner, scope), name) is not UNKNOWN or UNKNOWN
            case ast.Attribute(owner, "size"), [dim]:
                shape = members.attribute(self.of(owner, scope), "shape")
                return members.item(shape, self.of(dim, scope))
            case ast.Attribute(owner, "keys" | "values" | "items" as view), []:
                return members.entries(self.of(owner, scope), view, MAX_ENTRIES) or UNKNOWN
            case ast.Attribute(owner, "setdefault"), [key, _]:
                return members.item(self.of(owner, scope), self.of(key, scope))
            case ast.Attribute(owner, "get"), [key, *default]:
                items, name = self.of(owner, scope), self.of(key, scope)
                if type(items) is dict and type(name) is str:
                    missing = self.of(default[0], scope) if default else None
                    return self._entry(items.get(name, missing), name)
            case ast.Attribute(owner, "qsize"), []:
                return members.length(members.attribute(self.of(owner, scope), "queue"))
        return self._result(self.call_of(node, scope))

    def _result(self, call: Call | None) -> Any:
        """Return the value of a function that does nothing but return one."""
        match call and call.body:
            case [ast.Return(value)] | [ast.Expr(ast.Constant()), ast.Return(value)]:
                if call and self._depth < _MAX_DEPTH:
                    return replace(self, _depth=self._depth + 1).of(value, call.scope)
        return UNKNOWN

    def call_of(self, node: ast.Call, scope: Scope) -> Call | None:
        """Return the function of the user's that a call would run, with its arguments."""
        function = self.of(node.func, scope)
        if issubclass(type(function), nn.Module):
            function = members.attribute(wrappers.unwrapped(function), "forward")
        elif type(function) not in (FunctionType, MethodType, type):
            function = members.attribute(function, "__call__")
        if members.bound(function) is None:
            return None
        keywords = {each.arg: self.of(each.value, scope) for each in node.keywords if each.arg}
        return members.bound(function, [self.of(each, scope) for each in node.args], keywords)


def _is_among(value: Any, items: Any, place: Hashable) -> Condition:
    if issubclass(type(items), dict):
        if members.item(items, value) is not UNKNOWN:
            return UNSURE if issubclass(type(value), Count) else ALWAYS
        items = issubclass(type(value), Count) and members.entries(items, "keys", MAX_ENTRIES)
    if type(items) not in (list, tuple, set) or not 0 < len(items) <= MAX_ENTRIES:
        return UNSURE
    tests = (compared(value, ast.Eq(), each, (place, number)) for number, each in enumerate(items))
    return functools.reduce(operator.or_, tests)


def _calculated(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    result = op(left, right) if is_number(left) and is_number(right) else UNKNOWN
    kinds = [type(each) for each in (left, right) if issubclass(type(each), Count)]
    if not kinds:
        return result
    return (kinds[0] if len(kinds) == 1 else Count)(result) if type(result) is int else UNKNOWN
