"""An expression's value on every rank, worked out after the script has run it on this one."""

import ast
import functools
import os
import types
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from meshtrace.tracing.following import operations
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
    on_each_rank,
    own,
    truth,
)

MAX_TURNS = 1024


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


class Expressions(ABC):
    """Works out all but calls, which ``calls.Evaluator`` adds."""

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
                return value if value is OPAQUE else on_each_rank(operations.negated, value)
            case ast.UnaryOp(op, inner):
                return computed(operations.OPERATORS[type(op)], self.value(inner))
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
                return computed(operations.joined, "", *map(self.value, parts))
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
        if self._context.notes_losses:
            self.steer(node, value)

    def steer(self, node: ast.expr, value: Any) -> None:
        """Note that a value picks the code that runs next, or says how often that runs."""
        if type(value) is PerRank and not self._is_guessing:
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
        result = self._covered(
            node, computed(operations.OPERATORS[type(op)], left, right), left, right
        )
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
            return operations.if_it_matches(self._sources.local_rank, live)
        if name in self._marks.results and not callable(live):  # A property, cached or compiled.
            live = operations.if_it_matches(self._marks.results[name], live)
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
            self.steer(node, on_each_rank(operations.shape_at, container, key))
            is_table = is_a(container, torch.Tensor) and not container.is_floating_point()
            if found is UNKNOWN and is_number(key.own) and (is_table or container is UNKNOWN):
                return self._covered(node, operations.if_it_matches(OPAQUE, result), key)
        found = result if found is UNKNOWN else found
        if type(key) is not str or is_marked(found):
            return found
        if is_marked(variable := operations.if_it_matches(self._sources.variable(key), found)):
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
                step = on_each_rank(operations.identical, left, right, isinstance(op, ast.Is))
            elif isinstance(op, ast.In | ast.NotIn) and type(right) is list and is_plain(right):
                step = on_each_rank(operations.among(right, is_in=isinstance(op, ast.In)), left)
            else:
                step = self._covered(
                    node, computed(operations.OPERATORS[type(op)], left, right), left, right
                )
            marked = [each for each in (left, right) if is_marked(each)]
            is_order = isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            if (
                step is OPAQUE
                and is_order
                and len(marked) == 1
                and operations.are_numbers(marked[0])
            ):
                # Whatever the bound is, the two ends lie on both sides of it if any ranks do.
                step = UNKNOWN
                if not self._is_guessing:
                    self._context.decide(node, marked[0].extremes, self._ranks)
            is_opaque = step is OPAQUE or result is OPAQUE
            result = OPAQUE if is_opaque else on_each_rank(operations.both, result, step)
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
        return on_each_rank(operations.chosen, condition, *results)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Any:
        loop, outer = node.generators[0], self._loop_variables
        self.steer(loop.iter, computed(len, given := self.value(loop.iter)))
        is_known = is_a(given, (list, tuple, range, set, dict)) and len(node.generators) == 1
        is_known = is_known and len(given) <= MAX_TURNS
        targets = [each for one in node.generators for each in ast.walk(one.target)]
        unknown = {each.id: UNKNOWN for each in targets if isinstance(each, ast.Name)}
        tests = [test for one in node.generators for test in one.ifs]
        element = node.value if isinstance(node, ast.DictComp) else node.elt
        pairs = []
        try:
            for each in given if is_known else [UNKNOWN]:
                self._loop_variables = (
                    outer | unknown | dict(operations.unpacked(loop.target, each))
                )
                conditions = list(map(self.value, tests))
                is_kept = functools.reduce(
                    functools.partial(on_each_rank, operations.both), conditions, True
                )
                with self.on(EVERY_RANK, has_run=truth(own(is_kept)) is not False):
                    pairs += [is_kept, kept(self.value(element))]
        finally:
            self._loop_variables = outer
        if not is_known or isinstance(node, ast.DictComp) or any(p is OPAQUE for p in pairs):
            return self._covered(node, OPAQUE, *pairs)
        return on_each_rank(operations.selected, *pairs)

    @abstractmethod
    def _call(self, node: ast.Call) -> Any: ...
