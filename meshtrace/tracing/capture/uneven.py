"""Which dimensions of a DTensor do not divide evenly among its ranks."""

import math
from collections import defaultdict

from torch.distributed.tensor import Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard


def uneven_dims(spec: DTensorSpec) -> dict[int, list[int]]:
    """Each such tensor dimension, with the mesh dimensions that split it."""
    splitting: dict[int, list[int]] = defaultdict(list)
    for mesh_dim, placement in enumerate(spec.placements):
        if isinstance(placement, Shard | _StridedShard):
            splitting[placement.dim].append(mesh_dim)
    uneven = {}
    for dim, mesh_dims in splitting.items():
        size = spec.shape[dim]
        size = size if isinstance(size, int) else size.node.hint
        if size is not None and size % math.prod(map(spec.mesh.size, mesh_dims)):
            uneven[dim] = mesh_dims
    return uneven
