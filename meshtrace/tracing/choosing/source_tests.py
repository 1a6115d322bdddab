"""The ranks that a script sets apart, found by working out its tests on the rank for every rank.

It reads the user's own files. A name counts as the rank if it is assigned one, or is called so.
"""

import ast
import contextlib
import linecache
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import numpy

from meshtrace._torch import frames
from meshtrace._torch.rank_reads import RankReads
from meshtrace.tracing.choosing.rank_reads import odd_groups
from meshtrace.tracing.plans import Launch
from meshtrace.tracing.rank import RankObserver

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: numpy.isin,
    ast.NotIn: numpy.isin,  # It parts the ranks in the same way.
    ast.And: numpy.logical_and,
    ast.Or: numpy.logical_or,
}


class _Unknown(Exception):
    pass


class _Evaluator:
    """Gives an expression's value on every rank, as an array."""

    def __init__(self, tree: ast.AST, known: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        self._known, self._live = known, live
        self._assigned: dict[str, ast.expr] = {}
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
            pairs = [(node.targets[0], node.value)]
            if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(node.targets[0].elts, node.value.elts, strict=False))
            for target, value in pairs:
                if isinstance(target, ast.Name | ast.Attribute):
                    self._assigned.setdefault(ast.unparse(target), value)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() as number):
                return number
            case ast.Name() | ast.Attribute():
                return self._variable(ast.unparse(node))
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return [self.value(item) for item in items]
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return numpy.logical_not(self.value(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(left), self.value(right))
            case ast.BoolOp(op, values):
                return reduce(_OPERATORS[type(op)], self._known_of(values))
            case ast.Compare(left, ops, rest) if all(type(op) in _OPERATORS for op in ops):
                sides = [self.value(each) for each in (left, *rest)]
                steps = zip(ops, sides, sides[1:], strict=False)
                return reduce(numpy.logical_and, (_OPERATORS[type(o)](a, b) for o, a, b in steps))
            case ast.Call(ast.Name("int"), [inner]):
                return self.value(inner)
            case ast.Subscript(_, ast.Constant(str() as name)):
                return self._named(name.lower())
            case ast.Call(
                ast.Attribute(ast.Subscript(_, ast.Constant(str() as axis)), "get_local_rank"), []
            ):
                return self._named(f"{axis}_rank")
            case ast.Call(ast.Attribute(_, "get_local_rank"), [ast.Constant(str() as axis)]):
                return self._named(f"{axis}_rank")
            case ast.Call(ast.Attribute(_, "get" | "getenv"), [ast.Constant(str() as name), *_]):
                return self._named(name.lower())
            case ast.Call(ast.Attribute(_, name) | ast.Name(name), [], []):
                return self._named(name.removeprefix("get_"))
        raise _Unknown

    def _known_of(self, values: Sequence[ast.expr]) -> Iterator[Any]:
        """Yield the parts of an ``and`` or an ``or`` that can be worked out.

        Any other may go either way.
        """
        for value in values:
            with contextlib.suppress(_Unknown):
                yield self.value(value)

    def _named(self, name: str) -> Any:
        if name not in self._known:
            raise _Unknown
        return self._known[name]

    def _variable(self, name: str) -> Any:
        if (assigned := self._assigned.pop(name, None)) is not None:
            try:
                with contextlib.suppress(_Unknown):
                    return self.value(assigned)
            finally:
                self._assigned[name] = assigned
        first, *attributes = name.split(".")
        with contextlib.suppress(_Unknown):
            return self._named([first, *attributes][-1].lower().strip("_"))
        live = reduce(
            lambda of, key: getattr(of, "__dict__", {}).get(key), attributes, self._live.get(first)
        )
        if type(live) is not int:
            raise _Unknown
        return live


def _positions(
    launch: Launch, mesh: Mapping[str, int], order: Sequence[int] | None
) -> dict[str, Any]:
    ranks = numpy.arange(launch.world_size)
    places = ranks if order is None else numpy.argsort(order)
    coordinates = numpy.unravel_index(places, tuple(mesh.values()))
    by_names = {
        "rank global_rank process_index": ranks,
        "local_rank local_process_index": ranks % launch.ranks_per_node,
        "node_rank group_rank": ranks // launch.ranks_per_node,
        "world_size num_processes": launch.world_size,
        "local_world_size": launch.ranks_per_node,
    }
    known = {f"{axis}_rank": each for axis, each in zip(mesh, coordinates, strict=True)}
    return known | {name: value for names, value in by_names.items() for name in names.split()}


def _tests(known: Mapping[str, Any]) -> Iterator[numpy.ndarray]:
    for module in list(sys.modules.values()):
        live = getattr(module, "__dict__", {})
        file = live.get("__file__")
        if not (isinstance(file, str) and file.endswith(".py") and frames.is_own_file(file)):
            continue
        with contextlib.suppress(SyntaxError, RecursionError), numpy.errstate(all="ignore"):
            evaluator = _Evaluator(
                tree := ast.parse("".join(linecache.getlines(file))), known, live
            )
            for node in ast.walk(tree):
                is_test = isinstance(node, ast.Compare | ast.BoolOp)
                test = node if is_test else getattr(node, "test", None)
                with contextlib.suppress(_Unknown, TypeError, ValueError, ArithmeticError):
                    if isinstance(test, ast.expr) and numpy.ndim(value := evaluator.value(test)):
                        yield numpy.asarray(value, dtype=bool)


class SourceTests(RankObserver):
    """Hints at more ranks, until each test goes both ways and each odd group has a traced rank."""

    def installed(self) -> AbstractContextManager[None]:
        self._reads = RankReads()
        return self._reads.watching_new_groups()

    def report(self) -> None:
        launch, first = self.rank.plan.launch, self.rank.spec.contributors
        world_size, traced = launch.world_size, list(first)
        if len(first) in (0, world_size):  # On gloo, and in a small job, all ranks run.
            return
        for outcomes in _tests(_positions(launch, *self.stream.groups.mesh())):
            for way in (outcomes, ~outcomes) if outcomes.shape == (world_size,) else ():
                if not way[traced].any():
                    traced += way.nonzero()[0][:1].tolist()
        for ranks in odd_groups([*self._reads.made, *self._reads.made_by_user], world_size):
            if not set(ranks) & set(traced):
                traced.append(ranks[0])
        self.rank.hints.other_ranks += traced[len(first) :]
