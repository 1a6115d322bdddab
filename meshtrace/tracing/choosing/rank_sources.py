"""The functions and variables that tell a script which rank it is on."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch.c10d import members_of
from meshtrace.tracing.following.sources import Sources
from meshtrace.tracing.following.values import (
    OPAQUE,
    UNKNOWN,
    as_tuple,
    computed,
    is_a,
    item,
    on_each_rank,
    own,
    per_rank,
)
from meshtrace.tracing.launches import Launch

_HINT = re.compile(r"rank|coordinate|current_device", re.IGNORECASE)


class RankSources(Sources):
    def __init__(self, launch: Launch, rank: int, groups: Sequence[Sequence[int]]) -> None:
        """``groups`` grows by the members of each group that the script makes."""
        self._rank, self._world, self._groups = rank, launch.world_size, groups
        self.rank = per_rank(range(self._world), rank)
        self.local_rank = computed(int.__mod__, self.rank, launch.ranks_per_node)
        self._variable = cache(
            lambda name: on_each_rank(self._variable_of(launch, name), self.rank)
        )
        first, *others = launch.starts
        #: The launcher's variables that differ between ranks.
        self.variables = {
            n for each in others for n, _ in each.variables.items() - first.variables.items()
        }
        self.is_spawned = first.call is not None
        self._members = cache(self._groups_like)
        self.functions = {
            dist.get_rank: lambda given: self.position_in(given.get("group")),
            dist.get_node_local_rank: lambda _: computed(int, self.variable("LOCAL_RANK")),
            dist.get_process_group_ranks: lambda given: self.members(given["group"]),
            dist.get_global_rank: self._global_rank,
            dist.get_group_rank: self._group_rank,
            DeviceMesh.get_rank: lambda _: self.rank,
            DeviceMesh.get_local_rank: self._along_an_axis,
            DeviceMesh.get_coordinate: self._coordinate,
            type(os.environ).__getitem__: lambda given: self.variable(given["key"]),
            os.getenv: lambda given: self.variable(given["key"]),
            torch.cuda.current_device: lambda _: self.local_rank,
            torch.accelerator.current_device_index: lambda _: self.local_rank,
        }

    @staticmethod
    def _variable_of(launch: Launch, name: str) -> Callable[[int], str | None]:
        return lambda rank: launch.variable_of(rank, name)

    def is_hinted_at(self, name: str) -> bool:
        return _HINT.search(name) is not None

    def variable(self, name: Any) -> Any:
        return self._variable(name) if type(name) is str and name in self.variables else UNKNOWN

    def members(self, group: Any) -> Any:
        """Return the members of the group that each rank has in the place of this one."""
        if (group := own(group)) is None:
            return list(range(self._world))
        if not is_a(group, dist.ProcessGroup):
            return OPAQUE if group is UNKNOWN else UNKNOWN
        return self._members(members_of(group))[0]

    def position_in(self, group: Any) -> Any:
        if (group := own(group)) is None:
            return self.rank
        if not is_a(group, dist.ProcessGroup):
            return OPAQUE if group is UNKNOWN else UNKNOWN
        return self._members(members_of(group))[1]

    def _groups_like(self, ours: tuple[int, ...]) -> tuple[Any, Any]:
        """Return each rank's members and position, in its counterpart of this rank's group."""
        members: list[Any] = [UNKNOWN] * self._world
        positions = [-1] * self._world
        beside, copies = self._made_beside(ours), list(self._shifted(ours))
        if sum(map(len, beside)) < self._world and set(copies) <= set(map(tuple, self._groups)):
            beside = max(beside, copies, key=len)  # Other groups were made between them.
        for group in map(list, beside or copies):
            for position, rank in enumerate(group):
                members[rank], positions[rank] = group, position
        if len(ours) == self._world:
            return list(ours), per_rank(positions, self._rank)
        return per_rank(members, self._rank), per_rank(positions, self._rank)

    def _made_beside(self, ours: tuple[int, ...]) -> list[Sequence[int]]:
        """Return the run of groups with no rank in common that the script made with this one."""
        run: list[Sequence[int]] = []
        taken: set[int] = set()
        for group in self._groups:
            if not taken.isdisjoint(group):
                if sorted(ours) in run:
                    break
                run, taken = [], set()
            run.append(group)
            taken.update(group)
        return run if sorted(ours) in run and len(run) > 1 else []

    def _shifted(self, ours: tuple[int, ...]) -> Iterator[Sequence[int]]:
        """Yield copies of a group that fill the world, or else the group alone."""
        offsets, free = numpy.array(ours) - min(ours), numpy.ones(2 * self._world, bool)
        copies = []
        for first in range(self._world):
            if free[first]:
                free[copy := offsets + first] = False
                copies.append(tuple(copy.tolist()))
        fills = len(copies) * len(ours) == self._world and ours in copies
        yield from copies if fills else [ours]

    def _global_rank(self, given: Mapping[str, Any]) -> Any:
        return on_each_rank(item, self.members(given["group"]), given["group_rank"])

    def _group_rank(self, given: Mapping[str, Any]) -> Any:
        if given["global_rank"] is self.rank:
            return self.position_in(given["group"])
        return computed(list.index, self.members(given["group"]), given["global_rank"])

    def _along_an_axis(self, given: Mapping[str, Any]) -> Any:
        mesh, axis = own(given["self"]), given.get("mesh_dim")
        if not is_a(mesh, DeviceMesh) or axis is UNKNOWN:
            return OPAQUE
        return self.position_in(mesh.get_group(axis))

    def _coordinate(self, given: Mapping[str, Any]) -> Any:
        if not is_a(mesh := own(given["self"]), DeviceMesh):
            return OPAQUE
        if mesh.get_coordinate() is None:
            return UNKNOWN
        positions = (self.position_in(mesh.get_group(axis)) for axis in range(mesh.ndim))
        return on_each_rank(as_tuple, *positions)
