"""An expression's value on every rank, worked out after the script has run it on this one."""

import ast
import bisect
import functools
import inspect
import math
import operator
import os
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy
import torch
import torch.distributed as dist

from meshtrace._torch import frames
from meshtrace.tracing.following.decisions import EVERY_RANK, RankSet
from meshtrace.tracing.following.marks import Marks
from meshtrace.tracing.following.sources import Sources
from meshtrace.tracing.following.syntax import Position, position_of
from meshtrace.tracing.following.values import (
    OPAQUE,
    UNKNOWN,
    Missing,
    PerRank,
    as_tuple,
    attribute,
    computed,
    is_a,
    is_marked,
    is_number,
    is_plain,
    item,
    kept,
    matches,
    on_each_rank,
    own,
    truth,
)

_MAX_TURNS = 1024
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_PURE_FUNCTIONS = {
    *(int, float, bool, str, repr, hash, abs, min, max, sum, any, all, divmod, pow, round, bin),
    *(range, slice, list, tuple, set, frozenset, sorted, format, isinstance, numpy.isin),
    *(bisect.bisect_left, bisect.bisect_right, *_OPERATORS.values(), operator.contains),
    *(each for each in vars(math).values() if inspect.isbuiltin(each)),
}
_PURE_METHODS = {"index", "count", "keys", "values", "item", "tolist", "any", "all", "sum"}
_SIZES = {"size", "numel", "dim", "element_size"}
#: What these return for a rank's number is about its device or its peers, and is no other number.
_NO_ARITHMETIC = ("torch.cuda", "torch.accelerator", "torch.distributed", "logging", "builtins")


class Context(Protocol):
    marks: Marks
    sources: Sources
    notes_losses: bool
    #: What the statement's calls have returned, as far as that was seen.
    results: dict[Position, Any]

    def variable(self, name: str) -> Any: ...

    def bind(self, name: str, value: Any) -> None: ...

    def keep_for(self, generator: types.CodeType, given: "Arguments") -> None:
        """Keep a generator's arguments until it starts."""

    def decide(self, node: ast.expr, sets: Mapping[Hashable, RankSet] | None, by: RankSet) -> None:
        """Note that the ranks ``by`` part into these sets. None says that this is not known."""


@dataclass
class Arguments:
    positional: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def marked(self) -> list[Any]:
        return list(filter(is_marked, (*self.positional, *self.keywords.values())))


class Evaluator:
    def __init__(self, context: Context) -> None:
        self._context, self._sources, self._marks = context, context.sources, context.marks
        #: The ranks that get to the part of the expression that is being worked out.
        self._ranks = EVERY_RANK
        #: Whether this rank has not run that part, which is then worked out only for its value.
        self._is_guessing = False
        self._loop_variables: dict[str, Any] = {}

    @contextmanager
    def on(self, ranks: RankSet, *, has_run: bool) -> Iterator[None]:
        before = self._ranks, self._is_guessing
        self._ranks, self._is_guessing = self._ranks & ranks, self._is_guessing or not has_run
        try:
            yield
        finally:
            self._ranks, self._is_guessing = before

    def value(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if name in self._loop_variables:
                return self._loop_variables[name]
            case ast.Name(name):
                return self._context.variable(name)
            case ast.NamedExpr(ast.Name(name), inner):
                self._context.bind(name, value := self.value(inner))
                return value
            case ast.Attribute(inner, name):
                return self._attribute(self.value(inner), name, self._result(node))
            case ast.Subscript(inner, key):
                return self._item(node, self.value(inner), self.value(key), self._result(node))
            case ast.Call():
                return self._call(node)
            case ast.UnaryOp(ast.Not(), inner):
                value = self.value(inner)
                return value if value is OPAQUE else on_each_rank(_negated, value)
            case ast.UnaryOp(op, inner):
                return computed(_OPERATORS[type(op)], self.value(inner))
            case ast.BinOp(left, op, right):
                return self.combined(node, op, self.value(left), self.value(right))
            case ast.Compare():
                return self._compared(node)
            case ast.BoolOp(op, [first, *rest]):
                after = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                ways = (after, None) if isinstance(op, ast.And) else (None, after)
                return self._either(first, *ways)
            case ast.IfExp(test, if_true, if_false):
                return self._either(test, if_true, if_false)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                values = on_each_rank(as_tuple, *map(kept, self._spread(items)))
                return on_each_rank(list, values) if isinstance(node, ast.List) else values
            case ast.Dict(keys, items):
                return self._dictionary(list(map(self.value, keys)), list(map(self.value, items)))
            case ast.Slice(start, stop, step):
                return computed(slice, *map(self.value, (start, stop, step)))
            case ast.JoinedStr(parts):
                return computed(_joined, "", *map(self.value, parts))
            case ast.FormattedValue(inner, _, spec):
                return computed(format, self.value(inner), self.value(spec) or "")
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Starred(inner) | ast.Await(inner) | ast.Yield(inner) | ast.YieldFrom(inner):
                self.lose(node, self.value(inner))
        return UNKNOWN

    def test(self, node: ast.expr, value: Any) -> None:
        """Note that the script goes by a value's truth."""
        if is_marked(value) and not self._is_guessing:
            self._context.decide(node, None if value is OPAQUE else value.truths, self._ranks)

    def lose(self, node: ast.expr, value: Any) -> None:
        """Note that a value goes where it cannot be followed, as into torch for a size."""
        if type(value) is PerRank and self._context.notes_losses and not self._is_guessing:
            self._context.decide(node, value.kinds, self._ranks)

    def arguments(self, node: ast.Call | ast.Subscript) -> Arguments:
        if isinstance(node, ast.Subscript):
            return Arguments([self.value(node.slice)])
        keywords = {each.arg: self.value(each.value) for each in node.keywords if each.arg}
        for mapping in (self.value(each.value) for each in node.keywords if not each.arg):
            for name, live in mapping.items() if type(mapping) is dict else ():
                keywords[name] = self._marks.get(name, live, dict, id(mapping))
        return Arguments(self._spread(node.args), keywords)

    def combined(self, node: ast.expr, op: ast.AST, left: Any, right: Any) -> Any:
        result = self._covered(node, computed(_OPERATORS[type(op)], left, right), left, right)
        for each in (left, right) if type(result) is Missing else ():
            self.lose(node, each)
        return result

    def _covered(self, node: ast.expr, result: Any, *operands: Any) -> Any:
        """Return a result. It is not ``OPAQUE`` if one rank can be traced for each value."""
        marked = list(filter(is_marked, operands))
        if result is not OPAQUE or not all(v is not OPAQUE and v.few_values for v in marked):
            return result
        for each in marked if not self._is_guessing else ():
            self._context.decide(node, each.few_values, self._ranks)
        return UNKNOWN

    def _result(self, node: ast.expr) -> Any:
        return self._context.results.get(position_of(node), UNKNOWN)

    def _spread(self, items: Sequence[ast.expr]) -> list[Any]:
        values = []
        for each in items:
            if not isinstance(each, ast.Starred):
                values.append(self.value(each))
            elif is_a(own(inner := self.value(each.value)), (tuple, list)):
                values += (on_each_rank(item, inner, n) for n in range(len(own(inner)[:64])))
        return values

    def _attribute(self, owner: Any, name: str, result: Any) -> Any:
        if is_marked(result):
            return result
        if is_marked(owner):
            return on_each_rank(attribute, owner, name)
        live = attribute(owner, name) if result is UNKNOWN else result
        if is_a(owner, torch.device) and name == "index":
            return _if_it_matches(self._sources.local_rank, live)
        if name in self._marks.results and not callable(live):  # A property, cached or compiled.
            live = _if_it_matches(self._marks.results[name], live)
        if owner is UNKNOWN or is_marked(live):
            return live if is_marked(live) else self._marks.get(name, live)
        if is_a(owner, types.ModuleType):
            return self._marks.get(name, live, types.ModuleType, id(vars(owner)))
        return self._marks.get(name, live, type(owner), id(owner))

    def _item(self, node: ast.expr, container: Any, key: Any, result: Any, *default: Any) -> Any:
        if is_marked(result):
            return result
        if container is os.environ and result is UNKNOWN:
            return self._sources.variable(key)
        if container is OPAQUE or key is OPAQUE:
            return OPAQUE
        found = on_each_rank(item, container, key, *default)
        if type(key) is PerRank:
            self.lose(node, key if found is UNKNOWN else found)
            is_table = is_a(container, torch.Tensor) and not container.is_floating_point()
            if found is UNKNOWN and is_number(key.own) and (is_table or container is UNKNOWN):
                return self._covered(node, _if_it_matches(OPAQUE, result), key)
        found = result if found is UNKNOWN else found
        if type(key) is not str or is_marked(found):
            return found
        if is_marked(variable := _if_it_matches(self._sources.variable(key), found)):
            return variable
        return self._marks.get(key, found, object, id(container))

    def _dictionary(self, keys: list[Any], values: list[Any]) -> Any:
        for key, value in zip(keys, values, strict=True):
            if type(key) is str and is_marked(value):
                self._marks.put(key, value, dict)
        is_known = all(key is not None and is_plain(key) for key in keys)
        return dict(zip(keys, map(own, values), strict=True)) if is_known else UNKNOWN

    def _compared(self, node: ast.Compare) -> Any:
        sides = [self.value(each) for each in (node.left, *node.comparators)]
        result: Any = True
        for op, left, right in zip(node.ops, sides, sides[1:], strict=False):
            if isinstance(op, ast.Is | ast.IsNot):
                step = on_each_rank(_identical, left, right, isinstance(op, ast.Is))
            elif isinstance(op, ast.In | ast.NotIn) and type(right) is list and is_plain(right):
                step = on_each_rank(_among(right, is_in=isinstance(op, ast.In)), left)
            else:
                step = self._covered(node, computed(_OPERATORS[type(op)], left, right), left, right)
            marked = [each for each in (left, right) if is_marked(each)]
            is_order = isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            if step is OPAQUE and is_order and len(marked) == 1 and _are_numbers(marked[0]):
                # Whatever the bound is, the two ends lie on both sides of it if any ranks do.
                step = UNKNOWN
                if not self._is_guessing:
                    self._context.decide(node, marked[0].extremes, self._ranks)
            is_opaque = step is OPAQUE or result is OPAQUE
            result = OPAQUE if is_opaque else on_each_rank(_both, result, step)
        if result is not OPAQUE:  # It may be stored where it cannot be followed.
            self.test(node, result)
        return result

    def _either(self, test: ast.expr, if_true: ast.expr | None, if_false: ast.expr | None) -> Any:
        """Work out a choice. A way that is None gives the test's own value."""
        self.test(test, condition := self.value(test))
        taken, results = truth(own(condition)), []
        sets = condition.truths if type(condition) is PerRank else {taken: EVERY_RANK}
        for outcome, way in ((True, if_true), (False, if_false)):
            ranks = sets.get(outcome, 0) | sets.get(UNKNOWN, 0)
            with self.on(ranks, has_run=taken is outcome or taken is UNKNOWN):
                results.append(kept(self.value(way) if way and ranks else condition))
        if type(condition) is not PerRank and taken is not UNKNOWN:
            return results[not taken]
        if any(each is OPAQUE for each in results) and type(condition) is not Missing:
            return OPAQUE
        if type(condition) is not PerRank:  # Either way may have run.
            return next(filter(is_marked, results), UNKNOWN)
        return on_each_rank(_chosen, condition, *results)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Any:
        loop, outer = node.generators[0], self._loop_variables
        self.lose(loop.iter, computed(len, given := self.value(loop.iter)))
        is_known = is_a(given, (list, tuple, range, set, dict)) and len(node.generators) == 1
        is_known = is_known and len(given) <= _MAX_TURNS
        targets = [each for one in node.generators for each in ast.walk(one.target)]
        unknown = {each.id: UNKNOWN for each in targets if isinstance(each, ast.Name)}
        tests = [test for one in node.generators for test in one.ifs]
        element = node.value if isinstance(node, ast.DictComp) else node.elt
        pairs = []
        try:
            for each in given if is_known else [UNKNOWN]:
                self._loop_variables = outer | unknown | dict(_unpacked(loop.target, each))
                conditions = list(map(self.value, tests))
                is_kept = functools.reduce(functools.partial(on_each_rank, _both), conditions, True)
                with self.on(EVERY_RANK, has_run=truth(own(is_kept)) is not False):
                    pairs += [is_kept, kept(self.value(element))]
        finally:
            self._loop_variables = outer
        if not is_known or isinstance(node, ast.DictComp) or any(p is OPAQUE for p in pairs):
            return self._covered(node, OPAQUE, *pairs)
        return on_each_rank(_selected, *pairs)

    def _call(self, node: ast.Call) -> Any:
        result, receiver, name = self._result(node), None, ""
        if isinstance(node.func, ast.Attribute):
            receiver, name = self.value(node.func.value), node.func.attr
            function = self._attribute(receiver, name, self._result(node.func))
        else:
            function = self.value(node.func)
        given = self.arguments(node)
        is_builtin = _module_of(function) == "builtins" and function not in (len, next, getattr)
        if is_marked(result) and not (is_builtin and function not in (int, float)):
            return result
        if is_builtin:
            result = UNKNOWN  # What was seen is the result of something that it has called.
        if (known := self._known_call(node, function, receiver, name, given)) is not NotImplemented:
            if known is OPAQUE and (is_marked(receiver) or given.marked):
                known = self._covered(node, known, receiver, *given.marked)
            return result if known is UNKNOWN else known
        self.lose(node.func, function)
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
            return _if_it_matches(self._marks.results.get(function.__name__, result), result)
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
            return values[0] if values[0] is OPAQUE else on_each_rank(_length, values[0])
        if function is next and values and isinstance(node.args[0], ast.GeneratorExp):
            return values[0] if values[0] is OPAQUE else on_each_rank(_first, *values)
        if function is enumerate and len(values) == 1 and is_a(values[0], (list, tuple, range)):
            return list(enumerate(values[0])) if len(values[0]) <= _MAX_TURNS else UNKNOWN
        is_immutable = is_a(own(receiver), (int, float, str, bytes, tuple, range, frozenset))
        if name and (is_immutable or name in _PURE_METHODS) and is_plain(own(receiver)):
            return UNKNOWN if given.keywords else computed(_method(name), receiver, *values)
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


def _if_it_matches(mark: Any, live: Any) -> Any:
    return mark if is_marked(mark) and matches(mark, live) else live


def _are_numbers(value: Any) -> bool:
    return type(value) is PerRank and all(map(is_number, value.values))


def _unpacked(target: ast.expr, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    for index, each in enumerate(target.elts) if isinstance(target, ast.Tuple) else ():
        yield from _unpacked(each, on_each_rank(item, value, index))


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda receiver, *values: getattr(receiver, name)(*values)


def _among(items: list[Any], *, is_in: bool) -> Callable[[Any], Any]:
    """Return a test that takes no longer for a long list of ranks than for a short one."""
    known = set(items) if all(map(is_number, items)) else items
    return lambda value: (value in known) is is_in if is_plain(value) else _as_missing(value)


def _as_missing(value: Any) -> Missing:
    return OPAQUE if value is OPAQUE else UNKNOWN


def _negated(value: Any) -> Any:
    return UNKNOWN if (known := truth(value)) is UNKNOWN else not known


def _both(first: Any, second: Any) -> Any:
    if first is OPAQUE or second is OPAQUE:
        return OPAQUE
    truths = (truth(first), truth(second))
    return False if False in truths else UNKNOWN if UNKNOWN in truths else True


def _identical(left: Any, right: Any, wanted: bool) -> Any:
    return UNKNOWN if Missing in (type(left), type(right)) else (left is right) is wanted


def _chosen(condition: Any, if_true: Any, if_false: Any) -> Any:
    return UNKNOWN if (known := truth(condition)) is UNKNOWN else if_true if known else if_false


def _selected(*pairs: Any) -> Any:
    if any(each is UNKNOWN for each in pairs[::2]):
        return UNKNOWN
    return [value for is_kept, value in zip(pairs[::2], pairs[1::2], strict=True) if is_kept]


def _first(items: list[Any], default: Any = UNKNOWN) -> Any:
    return items[0] if items else default


def _length(value: Any) -> Any:
    return (
        len(value)
        if type(value) in (list, tuple, str, range, dict, set, numpy.ndarray)
        else UNKNOWN
    )


def _joined(*parts: str) -> str:
    return "".join(parts)
