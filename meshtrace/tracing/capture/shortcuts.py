"""Work of torch's that makes no difference to a trace, and that a rank therefore skips."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.guards import PyExprCSEPass
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.schemas import AOTConfig
from torch._logging import _internal as logs
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from meshtrace._compat.patching import patch, together

aten = torch.ops.aten
_CPU, _META = torch.device("cpu"), torch.device("meta")
_TAKE_A_DEVICE = {aten.empty.memory_format, aten.empty_strided.default, aten._to_copy.default}
#: Most ops of a deep model's build and of its skeleton graphs. Their meta kernels say it all.
_QUICK = {
    *_TAKE_A_DEVICE,
    aten.detach.default,
    aten.split.Tensor,
    aten.clone.default,
    torch.ops._c10d_functional.all_gather_into_tensor.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
}


def _is_plain(value: Any, fakes: FakeTensorMode) -> bool:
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
    fakes: FakeTensorMode, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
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


def _without_text(original: Callable[..., Any]) -> Callable[..., Any]:
    """AOT prints each graph for a cache entry, which we never write, and for any logs."""

    def log(*args: Any) -> Any:
        if logs.log_state.artifact_names or logs.log_state.log_qname_to_level:
            return original(*args)
        if "TORCH_TRACE" in os.environ:
            return original(*args)
        return original(
            *(dataclasses.replace(a, enable_log=False) if type(a) is AOTConfig else a for a in args)
        )

    return log


def quick_compiles() -> AbstractContextManager[None]:
    return together(
        patch("unread-graph-text", graph_compile, "_log_joint_graph", _without_text),
        patch("unread-graph-text", graph_compile, "_log_fw_bw_graphs", _without_text),
        # Sharing subexpressions pays in guards that run for many steps, and ours run for one.
        patch("plain-guards", PyExprCSEPass, "count", lambda _: lambda self, parts: None),
        patch("plain-guards", PyExprCSEPass, "replace", lambda _: lambda self, part: ([], part)),
    )
