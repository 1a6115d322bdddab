"""The ranks whose shards have other sizes than their neighbours'."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_current_modes
from meshtrace._torch.dtensor import DTensorSpec, example_size, mesh_of, uneven_dims
from meshtrace.capture.events import Redistribution, SubclassOp
from meshtrace.tracing.rank import Rank, RankObserver


class UnevenShards(RankObserver):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._seen: set[tuple[int, int, tuple[int, ...]]] = set()

    def building(self) -> AbstractContextManager[None]:
        """Look at each DTensor that the builder makes.

        A builder may keep only the local tensor, so the step would show no DTensor.
        """

        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            def __init__(tensor: DTensor, *args: object, **kwargs: object) -> None:
                original(tensor, *args, **kwargs)
                self._see(tensor._spec)

            return __init__

        return patches.UNEVEN_SHARDS.applied(wrap)

    def on_op(self, event: SubclassOp) -> None:
        for tensor in event.tensors:
            if isinstance(tensor, DTensor):
                self._see(tensor._spec)

    def on_redistribution(self, event: Redistribution) -> None:
        self._see(event.before)
        self._see(event.after)

    def _see(self, spec: DTensorSpec) -> None:
        for dim, mesh_dims in uneven_dims(spec).items() if spec.tensor_meta else ():
            mesh, size = mesh_of(spec.mesh), example_size(spec.shape[dim])
            assert mesh is not None and size is not None
            key = (id(mesh), size, tuple(mesh_dims))
            if key not in self._seen and mesh._is_current_rank_part_of_mesh():
                self._seen.add(key)
                self.rank.hints.other_ranks += _one_rank_of_each_size(mesh, size, mesh_dims)


def _one_rank_of_each_size(mesh: DeviceMesh, size: int, mesh_dims: list[int]) -> list[int]:
    """Return one rank for each size of shard that ``torch.chunk`` cuts, axis after axis."""
    shards: dict[tuple[int, ...], int] = {(): size}
    for count in map(mesh.size, mesh_dims):
        cut: dict[tuple[tuple[int, ...], int], int] = {}
        for place, length in shards.items():
            full = -(-length // count)
            for index in range(count):
                cut.setdefault((place, max(0, min(full, length - index * full))), index)
        shards = {(*place, index): length for (place, length), index in cut.items()}
    with disable_current_modes():
        grid = mesh.mesh.numpy()
    here = dict(enumerate(mesh._coordinate_on_dim or ()))
    return [
        int(grid[tuple((here | dict(zip(mesh_dims, place, strict=True))).values())])
        for place in shards
    ]
