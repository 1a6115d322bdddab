"""What torch.compile needs besides the registration itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshtrace._torch import patches
from meshtrace._torch.compiler import BypassAOTAutogradCache, UserFunctionVariable
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.dtensor import DTensorSpec
from meshtrace.opaque.dtensor_ops import TRACED_KERNELS


def _is_distributed(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(getattr(value, "real_obj", value), DTensor | DeviceMesh | dist.ProcessGroup)


def bypassing_graph_cache() -> AbstractContextManager[None]:
    """Keep ranks from loading each other's graphs.

    AOTAutograd's disk cache is keyed on the Dynamo graph, which all ranks share.

    The AOT graph has this rank's slices and group names baked in, so ranks would load each
    other's. Inductor's own cache is keyed on the AOT graph, and stays in use.
    """

    def wrap(original: Callable[[fx.GraphModule], None]) -> Callable[[fx.GraphModule], None]:
        def check_cacheable(module: fx.GraphModule) -> None:
            graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
            if any(_is_distributed(node) for graph in graphs for node in graph.nodes):
                raise BypassAOTAutogradCache("the graph differs between ranks")
            original(module)

        return check_cacheable

    return patches.RANK_SAFE_CACHE.applied(wrap)


def specs_stay_traceable() -> AbstractContextManager[None]:
    """Let Dynamo go on reading a spec as a plain object.

    As an opaque value, a spec's properties fail an assertion, and its symbolic sizes cannot be
    hashed for a guard.
    """

    def wrap(original: Callable[[type], bool]) -> Callable[[type], bool]:
        return lambda cls: cls is not DTensorSpec and original(cls)

    return patches.TRACEABLE_SPECS.applied(wrap)


def inlining_our_ops() -> AbstractContextManager[None]:
    """Have Dynamo trace into our ops.

    Dynamo cannot hand a spec to an op, but it knows the calls that the op's kernel makes.
    """

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def call_function(called: Any, tx: Any, args: Any, kwargs: Any) -> object:
            if isinstance(called.value, OpOverload) and called.value in TRACED_KERNELS:
                return UserFunctionVariable(TRACED_KERNELS[called.value]).call_function(
                    tx, args, kwargs
                )
            return original(called, tx, args, kwargs)

        return call_function

    return patches.COMPILE_EXPORTED.applied(wrap)
