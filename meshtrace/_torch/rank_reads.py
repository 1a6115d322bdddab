"""Noticing when code that may act on it learns which rank it is on.

The public functions stay as they are, since Dynamo knows them by identity, and ``from
torch.distributed import get_rank`` would miss a wrapper. All of them end in a few low-level reads.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshtrace._torch import frames, patches
from meshtrace._torch.compiler import TracingContext
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.frames import CodeOwner, file_of, outwards, owner_of
from meshtrace._torch.patching import together
from meshtrace._torch.storages import has_data

Group = TypeVar("Group")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", b"RANK", b"LOCAL_RANK")
#: These tell a group's global ranks, and so where this rank is along the other axes.
_MEMBER_READS = {
    function.__code__
    for function in (dist.get_process_group_ranks, dist.get_global_rank, dist.get_group_rank)
}


class RankReads:
    def __init__(self) -> None:
        #: The user's lines that asked, each with the full name of its file.
        self.sources: dict[str, str] = {}
        #: The groups in which they learnt their position. None is the whole world.
        self.groups: dict[dist.ProcessGroup | None, None] = {}
        #: The groups whose members they learnt.
        self.member_lists: dict[dist.ProcessGroup, None] = {}
        #: The members of each group that was made, and of those that were not made for a mesh.
        self.made: list[list[int]] = []
        self.made_by_user: list[list[int]] = []

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def read(owner: object, *args: object) -> object:
                self._note_position(owner, sys._getframe(1))
                return original(owner, *args)

            return read

        def wrap_members(original: property) -> property:
            def read(world: object) -> object:
                if not torch.compiler.is_dynamo_compiling():
                    self._note_members(sys._getframe(1))
                return original.__get__(world)

            return property(read)

        reads = ("rank", "get_coordinate", "_sym_get_coordinate")
        return together(
            *(patches.RANK_READS.applied_at(name, wrap) for name in reads),
            patches.RANK_READS.applied_at("pg_group_ranks", wrap_members),
        )

    def watching_new_groups(self) -> AbstractContextManager[None]:
        """Note the members of each new group, since being in a group sets a rank apart too."""

        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def new_group(
                ranks: Iterable[int] | None = None, *args: object, **kwargs: object
            ) -> object:
                if ranks is not None:
                    callers = (file_of(each) for each in outwards(sys._getframe(1)))
                    others = (f for f in callers if owner_of(f) is not CodeOwner.MESHTRACE)
                    caller = next(f for f in others if not any(p.holds(f) for p in frames.C10D_API))
                    self.made.append(sorted(map(int, ranks)))
                    if frames.is_user_file(caller):
                        self.made_by_user.append(self.made[-1])
                return original(ranks, *args, **kwargs)

            return new_group

        return patches.RANK_READS.applied_at("_new_group_with_tag", wrap)

    def watching_environment(self) -> AbstractContextManager[None]:
        @torch.compiler.assume_constant_result  # So Dynamo calls it, instead of tracing it.
        def note() -> bool:
            stack = list(outwards(sys._getframe(1)))
            asking = next(f for f in stack if owner_of(file_of(f)) is not CodeOwner.MESHTRACE)
            # A library that goes through all variables is not after the rank.
            if not (frames.lists_a_mapping(asking) and frames.package_of(_asker(asking)[0])):
                self._note(asking, self.groups, [None])
            return True

        def wrap(original: Callable[[object, str], str]) -> Callable[[object, str], str]:
            def __getitem__(environment: object, key: str) -> str:
                if key in _RANK_VARIABLES:
                    note()
                return original(environment, key)

            return __getitem__

        return patches.RANK_READS.applied_at("__getitem__", wrap)

    def watching_shards(self, *, of_floats: bool) -> AbstractContextManager[None]:
        """Note each ``to_local`` of a shard that holds values, which tell its rank as well as any
        call.
        """

        def wrap(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            def to_local(tensor: DTensor, **options: object) -> torch.Tensor:
                is_compiling = torch.compiler.is_dynamo_compiling()
                if not is_compiling and (of_floats or not tensor.is_floating_point()):
                    self._note_shard(tensor, sys._getframe(1))
                return original(tensor, **options)

            return to_local

        return patches.RANK_READS.applied_at("to_local", wrap)

    @disable_dynamo
    def _note_position(self, owner: object, frame: FrameType) -> None:
        if isinstance(owner, DeviceMesh):
            names_the_read = any("get_coordinate" in name for name in frame.f_code.co_names)
            # Otherwise DTensor's C++ dispatch asked, on behalf of an op in this frame.
            if names_the_read or frames.DYNAMO.runs(frame) or frames.SHARD_OFFSETS.runs(frame):
                is_member = owner._coordinate_on_dim is not None
                groups = map(owner.get_group, range(owner.ndim)) if is_member else [None]
                self._note(frame, self.groups, groups)
        elif frame.f_code is dist.get_rank.__code__:
            self._note(frame, self.groups, [frame.f_locals["group"]])
        else:
            self._note(
                frame, self.groups, [owner if isinstance(owner, dist.ProcessGroup) else None]
            )

    @disable_dynamo
    def _note_members(self, frame: FrameType) -> None:
        if frame.f_code not in _MEMBER_READS or (group := frame.f_locals["group"]) is None:
            return
        # get_rank looks its own rank up there, and tells only the position.
        if frame.f_back and frame.f_back.f_code is not dist.get_rank.__code__:
            self._note(frame.f_back, self.member_lists, [group])

    @disable_dynamo
    def _note_shard(self, tensor: DTensor, frame: FrameType) -> None:
        local = tensor._local_tensor
        if has_data(local):
            mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
            cut = (mesh.get_group(dim) for dim, each in placements if not each.is_replicate())
            self._note(frame, self.groups, cut)

    def _note(self, frame: FrameType, table: dict[Group, None], groups: Iterable[Group]) -> None:
        file, line = _asker(frame)
        if frames.is_user_file(file) and (found := dict.fromkeys(groups)):
            self.sources[frames.source_name(file, line)] = file
            table.update(found)


def _asker(frame: FrameType) -> tuple[str, int]:
    """Return the file and line that get the answer.

    For a part of torch that acts on it, its caller's.
    """
    stack = (
        each
        for each in outwards(frame)
        if owner_of(file_of(each)) is not CodeOwner.PYTHON
        if not any(accessor.runs(each) for accessor in frames.RANK_ACCESSORS)
    )
    asking = next(stack, frame)
    if frames.DYNAMO_VARIABLES.runs(asking):
        compiled = [(each.filename, each.lineno or 1) for each in TracingContext.extract_stack()]
        return next((each for each in reversed(compiled) if not _passes_on(each[0])), ("<>", 0))
    file = file_of(asking)
    if owner_of(file) is CodeOwner.TORCH and not any(
        p.holds(file) for p in frames.ALIKE_ON_ALL_RANKS
    ):
        asking = next((each for each in stack if frames.is_user_file(file_of(each))), asking)
    return file_of(asking), asking.f_lineno


def _passes_on(file: str) -> bool:
    is_helper = frames.SHARD_OFFSETS.holds(file) or frames.DYNAMO.holds(file)
    return is_helper or owner_of(file) in (CodeOwner.PYTHON, CodeOwner.MESHTRACE)
