"""Keep DTensor's planning from pinning a dynamic size."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import tree_leaves
from meshtrace._torch.dtensor import DTensorSpec, OpSchema, OutputSharding, ShardingPropagator

_Propagate = Callable[[ShardingPropagator, OpSchema], OutputSharding]


def planning_without_guards() -> AbstractContextManager[None]:
    """Inside the block, choosing a sharding plan adds no guards on dynamic sizes.

    To price the plans that it rejects, DTensor asks questions such as whether the batch is odd.
    Each becomes a guard, and export refuses guards that narrow a size's declared range. The chosen
    plan still adds the guards that it needs when it runs. An op with an input that is sharded
    along a dynamic size keeps all its guards.
    """

    def wrap(original: _Propagate) -> _Propagate:
        def propagate(propagator: ShardingPropagator, schema: OpSchema) -> OutputSharding:
            leaves = tree_leaves((schema.args_schema, schema.kwargs_schema))
            specs = [leaf for leaf in leaves if isinstance(leaf, DTensorSpec) and leaf.tensor_meta]
            dynamic = [
                (size, any(getattr(placement, "dim", None) == dim for placement in spec.placements))
                for spec in specs
                for dim, size in enumerate[int | torch.SymInt](spec.shape)
                if isinstance(size, torch.SymInt)
            ]
            if not dynamic or any(is_sharded for _, is_sharded in dynamic):
                return original(propagator, schema)
            with dynamic[0][0].node.shape_env.suppress_guards():
                return original(propagator, schema)

        return propagate

    return patches.DYNAMIC_SIZES.applied(wrap)
