"""A process group, told by the mesh axes that it spans instead of by its name."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshtrace.ir.words import format_group_of


@dataclass(frozen=True, slots=True)
class Span:
    axes: tuple[str, ...]
    #: Only for a group that is not a slice of the mesh.
    ranks: tuple[int, ...] | None
    size: int
    channel: int
    #: If another mesh made the group for an axis that has one of our names, and other ranks.
    own_axis: str | None = None
    #: For an axis of a job's second mesh: its size, and the distance between its ranks.
    layout: tuple[int, int] | None = None

    def __str__(self) -> str:
        return format_group_of(self.axes, self.ranks)


def axis_sizes(mesh: DeviceMesh) -> dict[str, int]:
    names = mesh.mesh_dim_names or [f"dim{index}" for index in range(mesh.ndim)]
    return dict(zip(names, mesh.shape, strict=True))


def channel_of(group: dist.ProcessGroup) -> int:
    """Return a group's number among the groups with the same ranks.

    Every member holds all the groups of these ranks, and made them in the same order.
    """
    known = dist.distributed_c10d._world.pg_group_ranks
    twins = [pg.group_name for pg, members in known.items() if list(members) == list(known[group])]
    return twins.index(group.group_name)


class Groups:
    def __init__(self, mesh: DeviceMesh) -> None:
        self._adopt(mesh)

    def _adopt(self, mesh: DeviceMesh) -> None:
        self.sizes = axis_sizes(mesh)
        self._own = dict(zip(mesh._dim_group_names, self.sizes, strict=True))
        self._place = {rank: index for index, rank in enumerate(mesh.mesh.flatten().tolist())}
        self._spans: dict[str, Span] = {}

    def span(self, group: dist.ProcessGroup) -> Span:
        if group.group_name not in self._spans:
            ranks = tuple(dist.get_process_group_ranks(group))
            axes = self._axes(ranks, group)
            own_axis = self._disputed_name(group, axes)
            axes = () if own_axis else axes
            span = Span(axes, None if axes else ranks, len(ranks), channel_of(group), own_axis)
            self._spans[group.group_name] = span
        return self._spans[group.group_name]

    def _disputed_name(self, group: dist.ProcessGroup, axes: tuple[str, ...]) -> str | None:
        # A DeviceMesh describes each group that it makes by the name of its axis.
        kind, _, name = group.group_desc.partition("_")
        is_ours_too = kind == "mesh" and name in self.sizes and group.size() > 1
        return name if is_ours_too and axes != (name,) else None

    def axes_reached(self, group: dist.ProcessGroup) -> tuple[str, ...]:
        """Return the axes along which the members differ, even if they fill no slice."""
        return self._axes_reached(dist.get_process_group_ranks(group))

    def _axes_reached(self, ranks: Iterable[int]) -> tuple[str, ...]:
        places = [self._place[rank] for rank in ranks]
        coordinates = numpy.unravel_index(places, tuple(self.sizes.values()))
        return tuple(a for a, c in zip(self.sizes, coordinates, strict=True) if c.min() < c.max())

    def _axes(self, ranks: tuple[int, ...], group: dist.ProcessGroup) -> tuple[str, ...]:
        if list(ranks) != sorted(ranks) or not all(rank in self._place for rank in ranks):
            return ()
        if len(ranks) == 1:
            lone = [axis for axis, size in self.sizes.items() if size == 1]
            name = group.group_name
            return (self._own[name],) if name in self._own else tuple(lone[:1])
        axes = self._axes_reached(ranks)
        return axes if math.prod(self.sizes[axis] for axis in axes) == len(ranks) else ()
