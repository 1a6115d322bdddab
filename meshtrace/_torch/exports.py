"""Private names of torch.export and FX, and the looks inside torch that the probes need."""

import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch._higher_order_ops.wrap
from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
from torch._functorch import aot_autograd, predispatch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.distributed._composable import _get_registry
from torch.distributed._functional_collectives import traceable_collective_remaps
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._ops import utils as strategy_utils
from torch.export.unflatten import _assign_attr as assign_attr
from torch.export.unflatten import _AttrKind as AttrKind
from torch.fx.graph_module import _get_attr as get_attr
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
