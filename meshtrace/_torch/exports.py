"""Private names of torch.export and FX, and the looks inside torch that the probes need."""

import traceback
from collections.abc import Callable
from typing import NoReturn

import torch._higher_order_ops.wrap
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch._subclasses.fake_tensor import is_fake
from torch.distributed._composable import _get_registry
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._ops import utils as strategy_utils
from torch.export.unflatten import _assign_attr as assign_attr
from torch.export.unflatten import _AttrKind as AttrKind
from torch.fx.experimental.proxy_tensor import has_proxy_slot
from torch.fx.graph_module import _get_attr as get_attr
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from meshtrace._torch.patch_stack import wrapped_attribute

__all__ = ["AttrKind", "PythonReferenceAnalysis", "assign_attr", "get_attr", "sympy_interp"]

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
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
