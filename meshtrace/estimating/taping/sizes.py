"""Symbolic sizes as numbers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

_values: ContextVar[Mapping[Any, int]] = ContextVar("values")


def concrete(size: int | torch.SymInt) -> int:
    """Return a size as a number.

    A size that depends on data counts as the most that it can be, or else as nothing.
    """
    if isinstance(size, int):
        return size
    known = size.node.expr.xreplace(_values.get({}))
    if isinstance(known, int) or known.is_number:
        return int(known)
    most = size.node.hint or size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(most) if float(most) < 1 << 62 else 0


def symbols_in(graph: fx.Graph, inputs: Sequence[Any]) -> dict[Any, int]:
    """Return what each symbol of a graph is in the run with these inputs."""
    found = {}
    for node, given in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        example = node.meta.get("val")
        is_tensor = torch.is_tensor(example) and torch.is_tensor(given)
        for size, value in (
            zip(example.shape, given.shape, strict=False) if is_tensor else [(example, given)]
        ):
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol and type(value) is int:
                found[size.node.expr] = value
    return found


@contextmanager
def with_symbols(values: Mapping[Any, int]) -> Iterator[None]:
    before = _values.set(values)
    try:
        yield
    finally:
        _values.reset(before)
