"""Private names of torch.export and FX, and the looks inside torch that the probes need."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NoReturn, TypeVar

import torch._higher_order_ops.wrap
from torch import fx
from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
from torch._functorch import aot_autograd, predispatch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch.distributed._composable import _get_registry
from torch.distributed._functional_collectives import traceable_collective_remaps
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._ops import utils as strategy_utils
from torch.export.unflatten import _assign_attr as assign_attr
from torch.export.unflatten import _AttrKind as AttrKind
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    has_proxy_slot,
    track_tensor_tree,
)
from torch.fx.graph_module import _get_attr as get_attr
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from meshtrace._torch.patch_stack import wrapped_attribute

__all__ = [
    "AttrKind",
    "PythonReferenceAnalysis",
    "assign_attr",
    "get_attr",
    "predispatch",
    "replace_autocast_with_hop_pass",
    "sympy_interp",
]
T = TypeVar("T")

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
#: For each of c10d's collectives, the function that export calls in its place.
IN_PLACE_COLLECTIVES: dict[Any, Any] = traceable_collective_remaps
concatenate_meshes = DeviceMesh._concatenate


def saved_tensors_are_altered() -> bool:
    """Whether hooks of the user's pack what autograd saves. torch's own give back what they got."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and not str(getattr(hooks[0], "__module__", "")).startswith("torch.")


def is_unknown_to_export(tensor: torch.Tensor) -> bool:
    """Whether it takes a gradient, and the export under way did not get it or compute it."""
    mode = _get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
    is_older = tensor.requires_grad and (tensor.is_leaf or not is_fake(tensor))
    is_older = is_older and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_older and not has_proxy_slot(tensor, mode.tracer)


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


def hooks_on(tensor: torch.Tensor, is_accumulated: bool) -> list[Any]:
    hooks = tensor._post_accumulate_grad_hooks if is_accumulated else tensor._backward_hooks
    return list((hooks or {}).values())


def hooks_on_accumulator(weight: torch.Tensor) -> list[Any]:
    """Return the Python hooks of a weight's ``AccumulateGrad`` node.

    torch has no list of them, but a new hook's handle leads to the table that holds the others.
    """
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(weight).node
    hooks: list[Any] = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(print)
        handle.remove()
        hooks += (handle.hooks_dict_ref() or {}).values()
    return hooks


def is_replicated_by_hooks(module: torch.nn.Module) -> bool:
    return "replicate" in (_get_registry(module) or {})


class _StopCompiling(BaseException):
    """It is no Exception, so that it gets past torch's handlers."""


def graph_cache_key(compile_and_run: Callable[[], object]) -> str | None:
    """Return the key that a compilation looks up in AOTAutograd's disk cache; None if it does not
    look.

    The compilation is stopped as soon as the answer is known.
    """

    def look_up(key: str, *args: object, **kwargs: object) -> NoReturn:
        raise _StopCompiling(key)

    def trace(*args: object, **kwargs: object) -> NoReturn:
        raise _StopCompiling(None)

    try:
        with (
            wrapped_attribute(AOTAutogradCache, "_lookup", lambda _: look_up),
            wrapped_attribute(aot_autograd, "create_aot_state", lambda _: trace),
        ):
            compile_and_run()
    except _StopCompiling as stop:
        return stop.args[0]
    raise RuntimeError("the function ran without reaching AOTAutograd")


def _raised_in(error: Exception, *functions: str) -> bool:
    """Whether the innermost frame of an error's traceback is one of these functions of torch."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}" in functions


def export_rejected_an_argument(error: Exception) -> bool:
    """Whether export met a constructor argument, such as a spec, that no graph can hold."""
    return _raised_in(error, "torch._higher_order_ops.flat_apply.to_graphable")


def export_lost_a_mask(error: Exception) -> bool:
    """Whether the mask of an embedding's partial result leaked out of export, or was used up."""
    is_missing = _raised_in(error, "torch.distributed.tensor.placement_types._reduce_value")
    # torch raises a plain RuntimeError for the leak, so only the message identifies it.
    return is_missing or "fake tensor in the exported program constant" in str(error)


def dynamo_failed_on_a_member(error: Exception) -> bool:
    """Whether Dynamo failed to find where an object's property comes from."""
    return _raised_in(error, "torch._dynamo.variables.user_defined.get_source_by_walking_mro")


def count_collectives(mesh: DeviceMesh) -> int:
    """Return how many collectives the group of a one-axis gloo mesh has run."""
    return mesh.get_group()._get_sequence_number_for_group()  # type: ignore[attr-defined]


def count_priced_plans(run: Callable[[], object]) -> int:
    """Return how often DTensor's sharding rules price a redistribution during a call."""
    count = 0

    def counting(price: Callable[..., float]) -> Callable[..., float]:
        def redistribute_cost(*specs: object) -> float:
            nonlocal count
            count += 1
            return price(*specs)

        return redistribute_cost

    with wrapped_attribute(strategy_utils, "redistribute_cost", counting):
        run()
    return count
