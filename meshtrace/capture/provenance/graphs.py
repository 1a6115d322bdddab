"""Following values through the parts of a compiled graph that a trace does not run."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from meshtrace._torch.dispatch import (
    OpOverload,
    generator_of,
    reads_only_shapes,
    tree_leaves,
    works_on_lists,
)
from meshtrace._torch.modes import operands
from meshtrace.capture.events import NodeRan
from meshtrace.capture.provenance.contents import Contents, Place
from meshtrace.capture.provenance.flow import Flow, hashes_of
from meshtrace.ir.lineage import LEARNT, Form


class _Recipe(NamedTuple):
    op: int
    numbers: int
    indices: int
    inputs: Sequence[fx.Node]
    generator: torch.Generator | None


@cache
def _recipe(node: fx.Node) -> _Recipe:
    op: Any = node.target
    args, inner = (*node.args, *node.kwargs.values()), None
    if op is operator.getitem and isinstance(node.args[0], fx.Node):
        inner = node.args[0]
    if inner and isinstance(inner.target, OpOverload) and works_on_lists(inner.target):
        at, given = cast(int, node.args[1]), (*inner.args, *inner.kwargs.values())
        count = next(len(arg) for arg in inner.args if isinstance(arg, list | tuple))
        op = inner.target
        args = tuple(a[at % count] if isinstance(a, list) and len(a) == count else a for a in given)
    is_op = isinstance(op, OpOverload)
    inputs = [each for each in tree_leaves(args) if isinstance(each, fx.Node)]
    made = next(iter(operands([node.meta.get("val")], {})), None)
    generator = None
    if is_op and made is not None:
        generator = generator_of(op, node.args, node.kwargs, made.device)
    name = op._opname if is_op else getattr(op, "__name__", "")
    return _Recipe(
        hash(name), *hashes_of(args), [] if is_op and reads_only_shapes(op) else inputs, generator
    )


def follow_node(event: NodeRan, contents: Contents, flow: Flow) -> None:
    known = event.notes
    if not event.was_skipped:
        values = list(map(contents.value, operands([event.value], {})))
        known[event.node] = contents.joined(values) if values else None
        return
    stack = [event.node]
    if (place := event.notes.get(Place)) is None:  # One line of the user's calls the whole graph.
        place = event.notes[Place] = Place()
    while stack:
        recipe = _recipe(node := stack[-1])
        if missing := [each for each in recipe.inputs if each not in known]:
            stack += missing
            continue
        stack.pop()
        if node in known:
            continue
        inputs = [value for each in recipe.inputs if (value := known[each]) is not None]
        if recipe.generator is not None:
            known[node] = flow.drawn(recipe.generator, recipe.op, inputs, LEARNT)
        else:
            known[node] = contents.add(
                Form.COMPUTED,
                recipe.op,
                inputs,
                numbers=recipe.numbers,
                indices=recipe.indices,
                traits=LEARNT,
                place=place,
            )
    if isinstance(event.value, torch.Tensor) and (value := known[event.node]) is not None:
        contents.put(event.value, value)
