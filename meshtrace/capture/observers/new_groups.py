"""The groups that a rank makes. They are named by their count, so all ranks must make them all."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from meshtrace._torch import frames, patches
from meshtrace.capture.stream import Observer
from meshtrace.ir.layout import GroupMade


class NewGroups(Observer):
    def installed(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def new_group(
                ranks: Iterable[int] | None = None, *args: object, **kwargs: Any
            ) -> object:
                if not kwargs.get("use_local_synchronization"):
                    members = range(dist.get_world_size()) if ranks is None else ranks
                    made = GroupMade(tuple(sorted(map(int, members))), frames.user_line())
                    self.stream.notes.groups_made.append(made)
                return original(ranks, *args, **kwargs)

            return new_group

        return patches.RANK_READS.applied_at("_new_group_with_tag", wrap)
