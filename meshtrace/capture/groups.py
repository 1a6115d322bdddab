"""The names of a rank's groups: the axes of a mesh that is declared, or of those that it makes."""

import linecache
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import frames, patches
from meshtrace._torch.c10d import SPLIT_FROM, members_of
from meshtrace._torch.compiler import is_compiling
from meshtrace._torch.dispatch import disable_current_modes
from meshtrace._torch.groups import Groups, Span, channel_of
from meshtrace._torch.patching import together
from meshtrace.capture.handmade_axes import Axes, Made, axes_for, name_in, shape_of
from meshtrace.ir import Collective
from meshtrace.ir.layout import WORLD_AXIS

_LINES_READ = 4


class DeclaredGroups(Groups):
    """Groups are named after the axes of one mesh, which is known from the start."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self.declared, self.rank = mesh, dist.get_rank()

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()

    def mesh(self) -> tuple[dict[str, int], tuple[int, ...] | None]:
        return self.sizes, None

    def renamed(self, call: Collective) -> Collective:
        return call


class _Known(NamedTuple):
    """All that names a group. It is kept, since the job may destroy the group before it ends."""

    group: dist.ProcessGroup
    ranks: tuple[int, ...]
    channel: int


class DetectedGroups(Groups):
    """Groups are named after the first mesh that has names and holds all ranks.

    A job without one gets its axes at the end, from the groups that it has made by hand.
    """

    declared = None

    def __init__(self, rank: int, world_size: int, *, names_early: bool = True) -> None:
        """Without ``names_early``, it knows only the world until it is asked for the mesh."""
        self._is_naming = names_early
        self.rank, self.sizes = rank, {WORLD_AXIS: world_size}
        self._own, self._spans = {}, {}
        self._place = {each: each for each in range(world_size)}
        self._has_mesh = False
        #: Meshes that are not looked at yet. A slice gets its groups only after its constructor.
        self._new: list[DeviceMesh] = []
        #: For a group's name: the first axis that it was made for, and whether that is flattened.
        self._labels: dict[str, tuple[str, bool]] = {}
        self._known: dict[dist.ProcessGroup, _Known] = {}
        self._named: dict[Hashable, _Known] = {}
        self._current: dict[dist.ProcessGroup, Span] = {}
        self._made: list[Made] = []
        self._handmade: Axes | None = None

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            def __init__(mesh: DeviceMesh, *args: object, **kwargs: object) -> None:
                original(mesh, *args, **kwargs)
                if mesh.mesh_dim_names not in (None, (WORLD_AXIS,)) and not is_compiling():
                    self._new.append(mesh)

            return __init__

        def noting(original: Callable[..., object]) -> Callable[..., object]:
            def new_group(
                ranks: Iterable[int] | None = None, *args: object, **kwargs: Any
            ) -> object:
                ranks = None if ranks is None else list(ranks)
                if ranks != [] and (line := _line_that_makes_a_group()) is not None:
                    members = tuple(sorted(map(int, ranks or self._place)))
                    self._made.append(Made(members, name_in(kwargs.get("group_desc"), line)))
                return original(ranks, *args, **kwargs)

            return new_group

        return together(
            patches.MESH_IDENTITY.applied_at("__init__", wrap),
            patches.RANK_READS.applied_at("_new_group_with_tag", noting),
        )

    def mesh(self) -> tuple[dict[str, int], tuple[int, ...] | None]:
        """Return the mesh's axes and, unless they are in order, its ranks."""
        self._is_naming = True
        self._see_new_meshes()
        if not self._has_mesh and (axes := axes_for(self._made, len(self._place))):
            self.sizes, self._handmade = axes.sizes or self.sizes, axes
            self._current.clear()
        order = tuple(self._place)
        return self.sizes, None if list(order) == sorted(order) else order

    def span(self, group: dist.ProcessGroup) -> Span:
        if group not in self._known:
            self._known[group] = _Known(group, members_of(group), channel_of(group))
            if group in SPLIT_FROM:
                self.span(SPLIT_FROM[group][0])
        span = self._span_of(known := self._known[group])
        self._named[span.axes, span.ranks, span.layout, span.channel] = known
        return span

    def renamed(self, call: Collective) -> Collective:
        """Return a call with its group's present name. It may be older than the mesh."""
        known = self._named[call.axes, call.ranks, call.layout, call.channel]
        span = self._span_of(known)
        if call.peer is not None and not span.axes and known.group in SPLIT_FROM:
            # A pipeline splits a group off for each link, and its transfers still follow the axis.
            group, number = SPLIT_FROM[known.group]
            parent = self._known[group]
            peer, span = parent.ranks.index(known.ranks[call.peer]), self._span_of(parent)
            call = msgspec.structs.replace(call, peer=peer, channel=-1 - number)
        return msgspec.structs.replace(call, axes=span.axes, ranks=span.ranks, layout=span.layout)

    def _see_new_meshes(self) -> None:
        while self._new and self._is_naming:
            mesh = self._new.pop(0)
            names, groups = mesh.mesh_dim_names or (), getattr(mesh, "_dim_group_names", ())
            flattened = mesh._get_root_mesh()._flatten_mapping
            if not self._has_mesh and groups and mesh.size() == len(self._place):
                with disable_current_modes():
                    self._adopt(mesh)
                self._has_mesh, self._handmade = True, None
                self._current.clear()
            for axis, group in zip(names, groups, strict=False):
                if group not in self._labels:
                    self._labels[group] = (axis, axis in flattened)
                    self._current.clear()

    def _span_of(self, known: _Known) -> Span:
        self._see_new_meshes()
        if known.group not in self._current:
            self._current[known.group] = self._worked_out(known)
        return self._current[known.group]

    def _worked_out(self, known: _Known) -> Span:
        group, ranks, channel = known
        axes, size = self._axes(ranks, group), len(ranks)
        label, is_flattened = self._labels.get(group.group_name, (None, False))
        is_default = group.group_desc == "default_pg"
        shape = shape_of(ranks, len(self._place))
        if self._handmade and (size == 1 or not axes) and shape in self._handmade.others:
            return Span((self._handmade.others[shape],), None, size, channel, layout=shape)
        is_of_another_mesh = label not in self.sizes and not (axes and (is_flattened or is_default))
        if label and is_of_another_mesh and shape:
            return Span((label,), None, size, channel, layout=shape)
        return Span(axes, None if axes else ranks, size, channel)


def _line_that_makes_a_group() -> str | None:
    """Return the user's line that calls ``new_group`` and the next few, or None if torch calls."""
    for frame in frames.outwards():
        file = frames.file_of(frame)
        if frames.is_user_file(file):
            return "".join(linecache.getlines(file)[frame.f_lineno - 1 :][:_LINES_READ])
        if frames.torch_module(file) and not any(part.holds(file) for part in frames.C10D_API):
            return None
    return None
