"""Work of torch's that makes no difference to a trace, and that a rank therefore skips."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from meshtrace._torch import patches
from meshtrace._torch.compiler import AOTConfig, any_log_is_on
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


def shortcuts() -> AbstractContextManager[None]:
    return together(
        patches.LAZY_CHUNKS.applied(_lazily),
        patches.UNTIMED_GUARDS.applied(lambda _: lambda *args: 0.0),
        patches.UNREAD_GRAPH_TEXT.applied(_without_text),
        # Sharing subexpressions pays in guards that run for many steps, and ours run for one.
        patches.PLAIN_GUARDS.applied_at("count", lambda _: lambda self, parts: None),
        patches.PLAIN_GUARDS.applied_at("replace", lambda _: lambda self, part: ([], part)),
    )
