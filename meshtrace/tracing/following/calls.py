"""What a call returns on every rank, as far as that can be told without making it again."""

import ast
import bisect
import functools
import inspect
import math
import operator
import os
import types
from typing import Any

import numpy
import torch
import torch.distributed as dist

from meshtrace._torch import frames
from meshtrace.tracing.following import operations
from meshtrace.tracing.following.expressions import MAX_TURNS, Arguments, Expressions
from meshtrace.tracing.following.syntax import position_of
from meshtrace.tracing.following.values import (
    OPAQUE,
    UNKNOWN,
    computed,
    is_a,
    is_marked,
    is_plain,
    matches,
    on_each_rank,
    own,
)

_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_PURE_FUNCTIONS = {
    *(int, float, bool, str, repr, hash, abs, min, max, sum, any, all, divmod, pow, round, bin),
    *(range, slice, list, tuple, set, frozenset, sorted, format, isinstance, bytes),
    *(bisect.bisect_left, bisect.bisect_right, *operations.OPERATORS.values(), operator.contains),
    *(each for each in vars(math).values() if inspect.isbuiltin(each)),
}
#: By their ids, since they are no plain functions.
_OF_NUMPY = {
    id(getattr(numpy, name))
    for name in (
        "isin",
        "unravel_index",
        "where",
        "argwhere",
        "nonzero",
        "flatnonzero",
        "searchsorted",
    )
}
_PURE_METHODS = {"index", "count", "keys", "values", "item", "tolist", "any", "all", "sum"}
_SIZES = {"size", "numel", "dim", "element_size"}
#: What these return for a rank's number is about its device or its peers, and is no other number.
_NO_ARITHMETIC = ("torch.cuda", "torch.accelerator", "torch.distributed", "logging", "builtins")


class Evaluator(Expressions):
    def _call(self, node: ast.Call) -> Any:
        result, receiver, name = self._result(node), None, ""
        if isinstance(node.func, ast.Attribute):
            receiver, name = self.value(node.func.value), node.func.attr
            function = self._attribute(receiver, name, self._result(node.func))
        else:
            function = self.value(node.func)
        given = self.arguments(node)
        is_builtin = _module_of(function) == "builtins" and function not in (len, next, getattr)
        is_builtin = is_builtin or id(function) in _OF_NUMPY
        if is_marked(result) and not (is_builtin and function not in (int, float)):
            return result
        if is_builtin:
            result = UNKNOWN  # What was seen is the result of something that it has called.
        if (known := self._known_call(node, function, receiver, name, given)) is not NotImplemented:
            if known is OPAQUE and (is_marked(receiver) or given.marked):
                known = self._covered(node, known, receiver, *given.marked)
            return result if known is UNKNOWN else known
        self.steer(node.func, function if not is_marked(receiver) else UNKNOWN)
        if is_a(function, type):
            self._note_fields(function, given)
            function = (
                inspect.getattr_static(function, "__init__") if _is_users(function) else function
            )
        code = function.__code__ if is_a(function, _ROUTINES[:2]) else None
        if code and frames.is_user_file(code.co_filename):
            if code.co_flags & inspect.CO_GENERATOR:
                self._context.keep_for(code, given)
            is_unseen = position_of(node) not in self._context.results
            return self._marks.results.get(code.co_name, result) if is_unseen else result
        if is_a(function, type(functools.cache(len))):  # It calls its function only once.
            return operations.if_it_matches(
                self._marks.results.get(function.__name__, result), result
            )
        numbers = [each for each in given.marked if not is_a(own(each), str)]
        for each in numbers:
            self.lose(node, each)
        if _may_compute_on(function, receiver, given, result):
            is_covered = self._covered(node, OPAQUE, receiver, *numbers) is UNKNOWN
            return result if is_covered else OPAQUE
        if _module_of(function).startswith("torch.distributed"):
            for each in (each for each in node.args if isinstance(each, ast.Name)):
                if self.value(each) is OPAQUE:  # A collective has given it the other ranks' values.
                    self._context.bind(each.id, UNKNOWN)
        return result

    def _known_call(
        self, node: ast.Call, function: Any, receiver: Any, name: str, given: Arguments
    ) -> Any:
        """Return the result of a call that can be made again, or else ``NotImplemented``."""
        values, result = given.positional, self._result(node)
        if name == "get" and values and (receiver is os.environ or is_a(own(receiver), dict)):
            return self._item(node, receiver, values[0], result, *[*values[1:], None][:1])
        if name == "rank" and is_a(own(receiver), dist.ProcessGroup):
            return self._sources.position_in(receiver)
        if name in _SIZES and type(receiver) in (
            torch.Tensor,
            torch.nn.Parameter,
            dist.ProcessGroup,
        ):
            return computed(function, *values)
        if function is getattr and len(values) > 1 and type(values[1]) is str:
            return self._attribute(values[0], values[1], result)
        if function is setattr and len(values) == 3 and type(values[1]) is str:
            self._marks.put(values[1], values[2], type(values[0]), id(values[0]))
        if function is len and len(values) == 1:
            return values[0] if values[0] is OPAQUE else on_each_rank(operations.length, values[0])
        if function is next and values and isinstance(node.args[0], ast.GeneratorExp):
            return values[0] if values[0] is OPAQUE else on_each_rank(operations.first, *values)
        if function is enumerate and len(values) == 1 and is_a(values[0], (list, tuple, range)):
            return list(enumerate(values[0])) if len(values[0]) <= MAX_TURNS else UNKNOWN
        is_immutable = is_a(own(receiver), (int, float, str, bytes, tuple, range, frozenset))
        if name and (is_immutable or name in _PURE_METHODS) and is_plain(own(receiver)):
            return (
                UNKNOWN if given.keywords else computed(operations.method(name), receiver, *values)
            )
        if id(function) in _OF_NUMPY and not given.keywords:
            return computed(function, *values)
        if name == "add_argument" and is_marked(default := given.keywords.get("default")):
            self._note_option(values, given.keywords, default)
        if not is_a(function, (*_ROUTINES, type)):
            return NotImplemented
        if (
            not is_a(function, types.MethodType)
            and function in _PURE_FUNCTIONS
            and not given.keywords
        ):
            return UNKNOWN if function is isinstance else computed(function, *values)
        source = self._sources.functions.get(getattr(function, "__func__", function))
        if source is None or position_of(node) in self._context.results:
            return NotImplemented
        bound = inspect.signature(function).bind_partial(*values, **given.keywords)
        return source({"self": receiver, **bound.arguments})

    def _note_option(self, flags: list[Any], options: dict[str, Any], default: Any) -> None:
        """Mark an option of argparse's whose default comes from the rank."""
        name = options.get("dest") or max(map(str, flags), key=len).lstrip("-").replace("-", "_")
        self._marks.put(name, computed(int, default) if options.get("type") is int else default)

    def _note_fields(self, kind: type, given: Arguments) -> None:
        """Mark the fields of an object whose constructor has no source, such as a dataclass."""
        names = inspect.getattr_static(kind, "__match_args__", ())
        for name, value in (*zip(names, given.positional, strict=False), *given.keywords.items()):
            if is_marked(value):
                self._marks.put(name, value, kind)


def _may_compute_on(function: Any, receiver: Any, given: Arguments, result: Any) -> bool:
    """Return whether a call that cannot be followed may return a number made of the rank's."""
    if receiver is OPAQUE:
        return True
    is_given = any(is_marked(v) and not is_a(own(v), str) for v in given.positional)
    if not is_given or not matches(OPAQUE, result) or function is UNKNOWN or is_a(function, type):
        return False
    is_method = receiver is not None and not is_a(receiver, types.ModuleType)
    return not (is_method or _module_of(function).startswith(_NO_ARITHMETIC))


def _is_users(kind: type) -> bool:
    code = getattr(inspect.getattr_static(kind, "__init__"), "__code__", None)
    return code is not None and frames.is_user_file(code.co_filename)


def _module_of(function: Any) -> str:
    return getattr(function, "__module__", None) or "" if is_a(function, (*_ROUTINES, type)) else ""
