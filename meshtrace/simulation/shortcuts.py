"""Work of torch's that makes no difference to a trace, and that a rank therefore skips."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from meshtrace._torch import patches
from meshtrace._torch.c10d import ALL_GATHER, REDUCE_SCATTER
from meshtrace._torch.compiler import AOTConfig, any_log_is_on
from meshtrace._torch.dispatch import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    in_kernel_invocation_manager,
)
from meshtrace._torch.modes import Args, Kwargs
from meshtrace._torch.patching import together

aten = torch.ops.aten
_CPU, _META = torch.device("cpu"), torch.device("meta")
_TAKE_A_DEVICE = {aten.empty.memory_format, aten.empty_strided.default, aten._to_copy.default}
#: Most ops of a deep model's build and of its skeleton graphs. Their meta kernels say it all.
_QUICK = {
    *_TAKE_A_DEVICE,
    aten.detach.default,
    aten.split.Tensor,
    aten.clone.default,
    ALL_GATHER,
    REDUCE_SCATTER,
}


def _is_plain(value: object, fakes: FakeTensorMode) -> bool:
    if isinstance(value, torch.Tensor):
        return (
            type(value) is FakeTensor
            and value.fake_mode is fakes
            and value.constant is None
            and value.layout is torch.strided
            and not value._has_symbolic_sizes_strides
        )
    if isinstance(value, list | tuple):
        return all(type(size) is int for size in value)
    return type(value) in (int, str)


def quick_fake(
    fakes: FakeTensorMode, op: OpOverload, args: Args, kwargs: Kwargs
) -> FakeTensor | list[FakeTensor] | None:
    """An op's result straight from its meta kernel, or None if it needs the fake mode."""
    if op not in _QUICK or not all(_is_plain(arg, fakes) for arg in args):
        return None
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        return None
    if op in _TAKE_A_DEVICE:
        kwargs = {**kwargs, "device": _META}
    with in_kernel_invocation_manager(fakes):
        result = op(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return FakeTensor(fakes, result, _CPU)
    return [FakeTensor(fakes, part, _CPU) for part in result]


def _without_text(original: Callable[..., object]) -> Callable[..., object]:
    """AOT prints each graph for a cache entry, which we never write, and for any logs."""

    def log(*args: object) -> object:
        if any_log_is_on() or "TORCH_TRACE" in os.environ:
            return original(*args)
        return original(
            *(dataclasses.replace(a, enable_log=False) if type(a) is AOTConfig else a for a in args)
        )

    return log


def quick_compiles() -> AbstractContextManager[None]:
    return together(
        patches.UNREAD_GRAPH_TEXT.applied(_without_text),
        # Sharing subexpressions pays in guards that run for many steps, and ours run for one.
        patches.PLAIN_GUARDS.applied_at("count", lambda _: lambda self, parts: None),
        patches.PLAIN_GUARDS.applied_at("replace", lambda _: lambda self, part: ([], part)),
    )
