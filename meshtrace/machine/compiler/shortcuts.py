"""Work of torch's that makes no difference to a trace, and that a rank therefore skips."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.compiler import AOTConfig, any_log_is_on
from meshtrace._torch.dispatch import fake_mode_is_on, is_foreach
from meshtrace._torch.dtensor import with_arguments
from meshtrace._torch.patching import together


def _without_text(original: Callable[..., object]) -> Callable[..., object]:
    """Keep AOT from printing graphs that nobody reads.

    AOT prints each graph for a cache entry, which we never write, and for any logs.
    """

    def log(*args: object) -> object:
        if any_log_is_on() or "TORCH_TRACE" in os.environ:
            return original(*args)
        return original(
            *(dataclasses.replace(a, enable_log=False) if type(a) is AOTConfig else a for a in args)
        )

    return log


class LazyChunks:
    """What ``torch.chunk`` gives, filled up with empty tensors. Each is made when asked for."""

    def __init__(self, tensor: torch.Tensor, count: int, dim: int) -> None:
        self._tensor, self._count, self._dim = tensor, count, dim

    def __getitem__(self, index: int) -> torch.Tensor:
        whole = self._tensor.size(self._dim)
        size = -(-whole // self._count)
        start = range(self._count)[index] * size
        if whole and start >= whole:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(size, whole - start))


def _lazily(original: Callable[..., object]) -> Callable[..., object]:
    def chunk(tensor: torch.Tensor, num_chunks: int, dim: int) -> object:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return (LazyChunks if is_plain else original)(tensor, num_chunks, dim)

    return chunk


def _once_for_equal_places(original: Callable[[object, Any], Any]) -> Callable[..., object]:
    """Plan a foreach op on one place of each kind in its lists. A model's layers are all alike."""

    def propagate(propagator: object, schema: Any) -> object:
        lists = [arg for arg in schema.args_schema if isinstance(arg, list | tuple)]
        if not is_foreach(schema.op) or fake_mode_is_on() or len(set(map(len, lists))) != 1:
            return original(propagator, schema)
        kinds: dict[tuple[object, ...], int] = {}
        places = [kinds.setdefault(each, len(kinds)) for each in zip(*lists, strict=True)]
        short = iter(zip(*kinds, strict=True))
        args = [
            type(arg)(next(short)) if isinstance(arg, list | tuple) else arg
            for arg in schema.args_schema
        ]
        plan = original(propagator, with_arguments(schema, args))
        if plan.needs_redistribute or plan.redistribute_schema is not None:
            return original(propagator, schema)
        if (specs := plan.output_spec) is not None:
            plan.output_spec = type(specs)(specs[place] for place in places)
        return plan

    return propagate


def shortcuts() -> AbstractContextManager[None]:
    return together(
        patches.LAZY_CHUNKS.applied(_lazily),
        patches.FOREACH_PLANS.applied(_once_for_equal_places),
        patches.UNTIMED_GUARDS.applied(lambda _: lambda *args: 0.0),
        patches.UNREAD_GRAPH_TEXT.applied(_without_text),
        # Sharing subexpressions pays in guards that run for many steps, and ours run for one.
        patches.PLAIN_GUARDS.applied_at("count", lambda _: lambda self, parts: None),
        patches.PLAIN_GUARDS.applied_at("replace", lambda _: lambda self, part: ([], part)),
    )
