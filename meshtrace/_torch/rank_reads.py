"""Noticing when the user's code asks which rank it is on.

The public functions stay as they are, since Dynamo knows them by identity, and ``from
torch.distributed import get_rank`` would miss a wrapper. All of them end in a few low-level reads.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import frames, patches
from meshtrace._torch.compiler import TracingContext
from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.frames import Owner, file_of, outwards, owner_of
from meshtrace._torch.patching import together

_RANK_VARIABLES = ("RANK", "LOCAL_RANK")


class RankReads:
    def __init__(self) -> None:
        #: The user's lines that asked.
        self.sources: dict[str, None] = {}
        #: The groups in which they asked for their position.
        self.groups: dict[dist.ProcessGroup, None] = {}
        #: The members of each group that was made.
        self.made: list[list[int]] = []

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def read(owner: DeviceMesh | dist.ProcessGroup, *args: object) -> object:
                self._note(owner, sys._getframe(1))
                return original(owner, *args)

            return read

        reads = ("rank", "get_coordinate", "_sym_get_coordinate")
        return together(*(patches.RANK_READS.applied_at(name, wrap) for name in reads))

    def watching_new_groups(self) -> AbstractContextManager[None]:
        """Being in a group or not is a difference too, which no call has to ask about."""

        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def new_group(
                ranks: Iterable[int] | None = None, *args: object, **kwargs: object
            ) -> object:
                if ranks is not None:
                    self.made.append(sorted(ranks))
                return original(ranks, *args, **kwargs)

            return new_group

        return patches.RANK_READS.applied_at("_new_group_with_tag", wrap)

    def watching_environment(self) -> AbstractContextManager[None]:
        """For the builder only: Dynamo traces ``os.environ``, and would trip over this."""

        def wrap(original: Callable[[object, str], str]) -> Callable[[object, str], str]:
            def __getitem__(environment: object, key: str) -> str:
                if key in _RANK_VARIABLES and dist.group.WORLD is not None:
                    stack = outwards(sys._getframe(1))
                    # os.getenv and Mapping.get only pass the question on.
                    asking = next(f for f in stack if owner_of(file_of(f)) is not Owner.PYTHON)
                    self._note(dist.group.WORLD, asking)
                return original(environment, key)

            return __getitem__

        return patches.RANK_READS.applied_at("__getitem__", wrap)

    @disable_dynamo
    def _note(self, owner: DeviceMesh | dist.ProcessGroup, frame: FrameType) -> None:
        names_the_read = any("get_coordinate" in name for name in frame.f_code.co_names)
        if isinstance(owner, DeviceMesh) and not (names_the_read or frames.DYNAMO.runs(frame)):
            return  # DTensor's C++ dispatch asked, on behalf of an op in this frame.
        if frame.f_code is dist.get_rank.__code__:
            owner = frame.f_locals["group"] or owner
        asking = next(
            each
            for each in outwards(frame)
            if not any(accessor.runs(each) for accessor in frames.RANK_ACCESSORS)
        )
        file, line = file_of(asking), asking.f_lineno
        if frames.DYNAMO_VARIABLES.runs(asking):
            stack = TracingContext.extract_stack()
            compiled = [each for each in stack if not frames.SHARD_OFFSETS.holds(each.filename)]
            if compiled:
                file, line = compiled[-1].filename, compiled[-1].lineno or 1
        if frames.is_user_file(file):
            self.sources[frames.source_name(file, line)] = None
            groups = owner.get_all_groups() if isinstance(owner, DeviceMesh) else [owner]
            self.groups.update(dict.fromkeys(groups))
