"""Keep DTensor's planning from pinning a dynamic size."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import tree_leaves
from meshtrace._torch.dtensor import DTensorSpec


def planning_without_guards() -> AbstractContextManager[None]:
    """To price the plans that it rejects, DTensor asks whether the batch is odd, and export
    refuses a program that asked. The plan that it takes still guards on what it needs when it
    runs. Inputs that are sharded along a dynamic size keep all their guards.
    """

    def wrap(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def propagate(propagator: Any, schema: Any) -> Any:
            leaves = tree_leaves((schema.args_schema, schema.kwargs_schema))
            specs = [leaf for leaf in leaves if isinstance(leaf, DTensorSpec) and leaf.tensor_meta]
            dynamic = [
                (size, any(getattr(placement, "dim", None) == dim for placement in spec.placements))
                for spec in specs
                for dim, size in enumerate(spec.shape)
                if isinstance(size, torch.SymInt)
            ]
            if not dynamic or any(is_sharded for _, is_sharded in dynamic):
                return original(propagator, schema)
            with dynamic[0][0].node.shape_env.suppress_guards():
                return original(propagator, schema)

        return propagate

    return patches.DYNAMIC_SIZES.applied(wrap)
