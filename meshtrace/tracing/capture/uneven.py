"""DTensors that do not divide evenly among their ranks."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import _disable_current_modes

from meshtrace._compat.patching import patch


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


class UnevenShards:
    """Collects ranks whose shards have other sizes than their neighbours'."""

    def __init__(self) -> None:
        self.ranks: dict[int, None] = {}
        self._seen: set[tuple[int, int, tuple[int, ...]]] = set()

    def watching_builder(self) -> AbstractContextManager[None]:
        """A builder may keep only the local tensor, so the step would show no DTensor."""

        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            def __init__(tensor: DTensor, *args: Any, **kwargs: Any) -> None:
                original(tensor, *args, **kwargs)
                self.see(tensor._spec)

            return __init__

        return patch("uneven-shards", DTensor, "__init__", wrap)

    def see(self, spec: DTensorSpec) -> None:
        for dim, mesh_dims in uneven_dims(spec).items() if spec.tensor_meta else ():
            mesh = getattr(spec.mesh, "real_obj", spec.mesh)
            size = (
                spec.shape[dim] if isinstance(spec.shape[dim], int) else spec.shape[dim].node.hint
            )
            key = (id(mesh), size, tuple(mesh_dims))
            if key not in self._seen and mesh._is_current_rank_part_of_mesh():
                self._seen.add(key)
                self.ranks.update(dict.fromkeys(_telling_ranks(mesh, size, mesh_dims)))


def _telling_ranks(mesh: DeviceMesh, size: int, mesh_dims: list[int]) -> list[int]:
    """One rank for each size of shard, as ``torch.chunk`` cuts them axis after axis."""
    shards: dict[tuple[int, ...], int] = {(): size}
    for count in map(mesh.size, mesh_dims):
        cut: dict[tuple[tuple[int, ...], int], int] = {}
        for place, length in shards.items():
            full = -(-length // count)
            for index in range(count):
                cut.setdefault((place, max(0, min(full, length - index * full))), index)
        shards = {(*place, index): length for (place, length), index in cut.items()}
    with _disable_current_modes():
        grid = mesh.mesh.numpy()
    here = dict(enumerate(mesh._coordinate_on_dim))
    return [
        int(grid[tuple((here | dict(zip(mesh_dims, place, strict=True))).values())])
        for place in shards
    ]
