"""What an expression of the script's stands for now, as far as looking things up can tell."""

import ast
import inspect
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from meshtrace._torch import frames, wrappers
from meshtrace.capture.variables import COUNTER
from meshtrace.tracing.following.syntax import body_of, position_of

UNKNOWN = object()
Scope = MutableMapping[str, Any]
#: How many calls deep an expression is followed.
_MAX_DEPTH = 3
_ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base**power if 0 <= power <= 64 else UNKNOWN,
}


class Gauge(NamedTuple):
    """A number that a test holds against another, as in ``len(bank) > 4096`` or ``step % 500``."""

    place: Hashable
    #: The source of the first number.
    name: str
    now: float | None
    goal: float | None


class Test(tuple[Gauge, ...]):
    """The value of a condition: the numbers that decide it."""


class Call(NamedTuple):
    code: CodeType
    body: Sequence[ast.stmt]
    scope: Scope


def gauges_in(value: object) -> Sequence[Gauge]:
    return value if type(value) is Test else ()


def number(value: Any) -> float | None:
    return value if type(value) in (int, float) else None


def value_of(node: ast.AST | None, scope: Scope, depth: int = 0) -> Any:
    def inner(each: ast.AST | None) -> Any:
        return value_of(each, scope, depth)

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name, UNKNOWN)
        case ast.Attribute(owner, name):
            return _attribute(inner(owner), name, depth)
        case ast.Subscript(owner, key):
            return _item(inner(owner), inner(key))
        case ast.UnaryOp(ast.USub(), operand):
            return _arithmetic(operator.sub, 0, inner(operand))
        case ast.UnaryOp(ast.Not(), operand):
            return Test(gauges_in(inner(operand)))
        case ast.BoolOp(_, parts):
            return Test(gauge for part in parts for gauge in gauges_in(inner(part)))
        case ast.BinOp(left, ast.Mod(), right) | ast.Compare(left, _, [right, *_]):
            return _test(node, (left, inner(left)), (right, inner(right)))
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _arithmetic(_ARITHMETIC[type(op)], inner(left), inner(right))
        case ast.Call(ast.Name("len"), [items]):
            return _length(inner(items), depth)
        case ast.Call(ast.Name("int"), [given]):
            return inner(given)
        case ast.Call(ast.Attribute(owner, "size"), [dim]):
            return _item(_attribute(inner(owner), "shape", depth), inner(dim))
        case ast.Call():
            return _result(call_of(node, scope, depth), depth)
    return UNKNOWN


def _test(node: ast.expr, left: tuple[ast.expr, Any], right: tuple[ast.expr, Any]) -> Test:
    if inner := (*gauges_in(left[1]), *gauges_in(right[1])):
        return Test(inner)
    if isinstance(left[0], ast.Constant) or (_rises(right[0]) and not _rises(left[0])):
        left, right = right, left
    return Test([Gauge(position_of(node), ast.unparse(left[0]), number(left[1]), number(right[1]))])


def _rises(node: ast.expr) -> bool:
    """Return whether it looks like the side of a comparison that counts."""
    text = ast.unparse(node)
    return text.startswith("len(") or bool(COUNTER.fullmatch(text))


def _arithmetic(op: Callable[[Any, Any], Any], left: object, right: object) -> Any:
    try:
        return UNKNOWN if None in (number(left), number(right)) else op(left, right)
    except ArithmeticError:
        return UNKNOWN


def _attribute(owner: Any, name: str, depth: int) -> Any:
    if name == "shape" and issubclass(type(owner), torch.Tensor):
        return UNKNOWN if nn.parameter.is_lazy(owner) or owner.is_nested else tuple(owner.shape)
    found: Any = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN:
        is_a_module = issubclass(type(owner), nn.Module)
        return wrappers.all_members(owner).get(name, UNKNOWN) if is_a_module else _item(owner, name)
    if found is not inspect.getattr_static(type(owner), name, None):
        return found
    if type(found) is property and found.fget:
        return _result(bound(MethodType(found.fget, owner)), depth)
    if type(found) is MemberDescriptorType:
        return getattr(owner, name, UNKNOWN)
    return MethodType(found, owner) if type(found) is FunctionType else found


def _item(owner: Any, key: Any) -> Any:
    if issubclass(type(owner), nn.Module) and type(key) in (int, str):
        return wrappers.all_members(owner).get(str(key), UNKNOWN)
    if issubclass(type(owner), dict) and type(key) in (int, str):
        return dict.get(owner, key, UNKNOWN)
    is_in_range = (
        type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner)
    )
    return owner[key] if is_in_range else UNKNOWN


def _length(items: Any, depth: int) -> Any:
    if issubclass(type(items), torch.Tensor):
        return _item(_attribute(items, "shape", depth), 0)
    if type(items).__module__ in ("builtins", "collections") and hasattr(items, "__len__"):
        return len(items)
    return _result(bound(_attribute(items, "__len__", depth)), depth)


def _result(call: Call | None, depth: int) -> Any:
    """Return the value of a function that does nothing but return one."""
    code = [each for each in call.body if not _is_a_docstring(each)] if call else []
    if call and depth < _MAX_DEPTH and len(code) == 1 and isinstance(code[0], ast.Return):
        return value_of(code[0].value, call.scope, depth + 1)
    return UNKNOWN


def _is_a_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def call_of(node: ast.Call, scope: Scope, depth: int = 0) -> Call | None:
    """Return the function of the user's that a call would run, with its arguments."""
    function = value_of(node.func, scope, depth)
    if issubclass(type(function), nn.Module):
        function = _attribute(wrappers.unwrapped(function), "forward", depth)
    elif type(function) not in (FunctionType, MethodType):
        function = _attribute(function, "__call__", depth)
    if bound(function) is None:
        return None
    keywords = {each.arg: value_of(each.value, scope, depth) for each in node.keywords if each.arg}
    return bound(function, [value_of(each, scope, depth) for each in node.args], keywords)


def bound(
    function: Any, args: Sequence[object] = (), keywords: Mapping[str, object] | None = None
) -> Call | None:
    """Return a function of the user's with these arguments. Its other variables are unknown."""
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    if type(function) is not FunctionType or not frames.is_own_file(function.__code__.co_filename):
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    own = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
    own.update(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    own |= {**frames.closure_of(function), **(function.__kwdefaults__ or {}), **(keywords or {})}
    own.update(zip(names, args, strict=False))
    return Call(code, body_of(code) or (), ChainMap(own, function.__globals__))
