"""Private names of DTensor: specs, placements, sharding rules and their caches."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, _redistribute, distribute_tensor
from torch.distributed.tensor._collective_utils import (
    MeshTopoInfo,
    redistribute_cost,
    spec_to_bytes,
)
from torch.distributed.tensor._collective_utils import (
    _compute_placement_transition_cost as placement_transition_cost,
)
from torch.distributed.tensor._dispatch import OpDispatcher
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor._op_schema import (
    OpSchema,
    OpSpec,
    OpStrategy,
    OutputSharding,
    RuntimeSchemaInfo,
)
from torch.distributed.tensor._ops._mask_buffer import MaskBuffer
from torch.distributed.tensor._ops._math_ops import _NormPartial as NormPartial
from torch.distributed.tensor._ops.single_dim_strategy import (
    _ShardingPlaceholder as ShardingPlaceholder,
)
from torch.distributed.tensor._ops.single_dim_strategy import (
    _SingleDimStrategyInfo as SingleDimStrategyInfo,
)
from torch.distributed.tensor._ops.single_dim_strategy import register_single_dim_strategy
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor._utils import compute_global_tensor_info
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _MaskPartial as MaskPartial
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = [
    "DTensorSpec",
    "MaskBuffer",
    "MaskPartial",
    "MeshTopoInfo",
    "NormPartial",
    "OpDispatcher",
    "OpSchema",
    "OpSpec",
    "OpStrategy",
    "OutputSharding",
    "RuntimeSchemaInfo",
    "ShardOrderEntry",
    "ShardingPlaceholder",
    "ShardingPropagator",
    "SingleDimStrategyInfo",
    "StridedShard",
    "TensorMeta",
    "compute_global_tensor_info",
    "placement_transition_cost",
    "redistribute_cost",
    "register_single_dim_strategy",
    "spec_to_bytes",
]

SHARD_DIM_ALL_TO_ALL = torch.ops._dtensor.shard_dim_alltoall
#: The order of mesh axes that strided shards stand for, or None if they stand for none.
strides_as_shard_order = DTensorSpec._maybe_convert_StridedShard_to_shard_order


def stock_dispatcher() -> OpDispatcher:
    return DTensor._op_dispatcher


def propagator() -> ShardingPropagator:
    return stock_dispatcher().sharding_propagator


def op_handlers() -> dict[OpOverload, Callable[..., Any]]:
    """Return the ops that DTensor runs through a function of their own, with no sharding rule."""
    return stock_dispatcher()._custom_op_handlers


def forget_decisions() -> None:
    """Clear DTensor's caches of sharding decisions, in Python and in C++, as a new rule needs."""
    _clear_sharding_prop_cache()


def forget_redistribution_plans() -> None:
    _redistribute._gen_transform_infos.cache_clear()


def cheapest_redistribution_is_forced() -> bool:
    return bool(_redistribute._FORCE_MIN_COST_REDISTRIBUTION_PLAN)


def uneven_dims(spec: DTensorSpec) -> dict[int, list[int]]:
    """Return each tensor dimension that does not divide evenly, with the mesh dimensions that split
    it.
    """
    splitting: dict[int, list[int]] = defaultdict(list)
    for mesh_dim, placement in enumerate(spec.placements):
        if isinstance(placement, Shard | StridedShard):
            splitting[placement.dim].append(mesh_dim)
    uneven = {}
    for dim, mesh_dims in splitting.items():
        size = example_size(spec.shape[dim])
        if size is not None and size % math.prod(map(spec.mesh.size, mesh_dims)):
            uneven[dim] = mesh_dims
    return uneven


def example_size(size: int | torch.SymInt) -> int | None:
    """Return a size's value in this call, read without a guard. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def mesh_of(value: object) -> DeviceMesh | None:
    """Return the mesh of a DTensor, or the mesh itself, also from the fakes that Dynamo makes of
    them.
    """
    value = value._spec.mesh if isinstance(value, DTensor) else value
    value = getattr(value, "real_obj", value)
    return value if isinstance(value, DeviceMesh) else None


def places_in_whole(spec: DTensorSpec) -> torch.Tensor:
    """Return the flat index in the whole tensor of each element of this rank's shard.

    This runs no collective.
    """
    whole = torch.arange(math.prod(spec.shape)).view(spec.shape)
    placements = tuple(Replicate() if each.is_partial() else each for each in spec.placements)
    if not spec.shard_order or spec.is_default_device_order(spec.shard_order):
        return distribute_tensor(whole, spec.mesh, placements, src_data_rank=None).to_local()
    meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
    source = DTensorSpec(spec.mesh, (Replicate(),) * spec.mesh.ndim, meta)
    target = DTensorSpec(spec.mesh, placements, meta, spec.shard_order)
    return _redistribute.redistribute_local_tensor(whole, source, target)


def with_arguments(schema: OpSchema, args: Sequence[object]) -> OpSchema:
    return OpSchema(schema.op, tuple(args), schema.kwargs_schema, schema.schema_info)


def spec_of(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def with_spec(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """Return a DTensor, with no op and no check."""
    return DTensor(local, spec, requires_grad=False)
