"""Marks the results of a model's calls in the autograd graph, and finds them again from a loss."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from meshtrace.tracing.later.models import Forward

_MARK = "meshtrace_forward"


class Call(NamedTuple):
    """One call of a model, as the autograd nodes of its results remember it."""

    forward: Forward
    is_replayed: bool
    #: Where the gradients of its arguments go.
    upstream: Sequence[GradientEdge]


@dataclass
class Reach:
    """What a backward would run through."""

    calls: list[Call] = field(default_factory=list)
    leaves: list[torch.Tensor] = field(default_factory=list)
    key: list[object] = field(default_factory=list)


def mark(result: torch.Tensor, call: Call, place: int) -> None:
    marks = result.grad_fn.metadata.setdefault(_MARK, {})  # type: ignore[union-attr]
    marks.setdefault(result.output_nr, (call, place))


def edges_to(tensors: Iterable[torch.Tensor]) -> list[GradientEdge]:
    needed = (each for each in tensors if each.requires_grad and torch.is_grad_enabled())
    return list(map(get_gradient_edge, needed))


def reach_of(losses: Sequence[torch.Tensor]) -> Reach:
    """Walk a backward's graph, and step over each call of a model that is marked in it."""
    reach, seen = Reach(), set[object]()
    edges: list[tuple[Any, int]] = [(each.grad_fn, each.output_nr) for each in losses]
    while edges:
        node, number = edge = edges.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        if marked := node.metadata.get(_MARK, {}).get(number):
            call, place = marked
            reach.key.append((call.forward, place))
            if id(call) not in seen:
                seen.add(id(call))
                reach.calls.append(call)
                edges += (each[:2] for each in call.upstream)
        elif hasattr(node, "variable"):
            reach.leaves.append(node.variable)
        else:
            if isinstance(node, BackwardCFunction):
                reach.key.append(type(node))
            edges += node.next_functions
    return reach
