"""The tracer of the export under way: what it knows of tensors, and adding nodes to its graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import fx
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    has_proxy_slot,
    track_tensor_tree,
)
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


class Recorder:
    """The tracer of the export under way."""

    def __init__(self) -> None:
        self._tracer = _current_tracer()

    def is_current(self) -> bool:
        return _current_tracer() is self._tracer

    def node_of(self, tensor: torch.Tensor | None) -> Any:
        """Return a tensor's node. A constant gets one."""
        return self._tracer.create_arg(
            None if tensor is None else self._tracer.unwrap_proxy(tensor)
        )

    def nodes_of_live_tensors(self) -> list[fx.Node]:
        return [each.proxy.node for each in self._tracer.tensor_tracker.values()]

    def add(self, op: Any, args: tuple[Any, ...], result: Callable[[], T]) -> tuple[fx.Node, T]:
        """Add a call of an op without running it. ``result`` makes what it would return."""
        given = tree_map_only(torch.Tensor, self._tracer.unwrap_proxy, args)
        proxy = self._tracer.create_proxy("call_function", op, given, {})
        with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
            made = result()
            track_tensor_tree(made, proxy, constant=None, tracer=self._tracer)
        return proxy.node, made

    def gradient_for(self, tensor: torch.Tensor) -> tuple[fx.Node, torch.Tensor]:
        """Return a new tensor that stands for the gradient of this one, and its node."""

        def like() -> torch.Tensor:
            if not isinstance(tensor, DTensor):
                return torch.empty_like(tensor, memory_format=torch.contiguous_format)
            whole = [Replicate() if each.is_partial() else each for each in tensor.placements]
            strides = make_contiguous_strides_for(tensor.shape)
            meta = TensorMeta(tensor.shape, strides, tensor.dtype)
            local = torch.empty_like(tensor._local_tensor, memory_format=torch.contiguous_format)
            return DTensor(
                local, DTensorSpec(tensor.device_mesh, tuple(whole), meta), requires_grad=False
            )

        node, gradient = self.add(torch.ops.aten.empty_like.default, (tensor,), like)
        node.meta["is_gradient"] = True
        return node, gradient

    @contextmanager
    def keeping_nodes(self) -> Iterator[None]:
        """After the block, each older tensor has its old node, even if an op has returned it."""
        known = list(self._tracer.tensor_tracker.items())
        try:
            yield
        finally:
            self._tracer.tensor_tracker.update(known)

    @contextmanager
    def collecting(self, nodes: list[fx.Node]) -> Iterator[None]:
        """Append to a list the nodes that the block adds."""
        graph = self._tracer.graph
        last = next(iter(reversed(graph.nodes)), None)
        try:
            yield
        finally:
            new = takewhile(lambda node: node is not last, reversed(graph.nodes))
            nodes += reversed(list(new))


def _current_tracer() -> Any:
    mode = _get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
    return mode and mode.tracer


def set_grad_mode(is_enabled: bool) -> None:
    """Set the grad mode in a way that export records."""
    torch._C._set_grad_enabled(is_enabled)


@contextmanager
def quietly_without_gradients() -> Iterator[None]:
    """Like ``no_grad``, but export does not record it."""
    before = torch.is_grad_enabled()
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(False)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(before)


def is_unknown_to_export(tensor: torch.Tensor) -> bool:
    """Whether it takes a gradient, and the export under way did not get it or compute it."""
    is_older = tensor.requires_grad and (tensor.is_leaf or not is_fake(tensor))
    is_older = is_older and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_older and not has_proxy_slot(tensor, _current_tracer())
