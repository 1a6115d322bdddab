"""Notes each group that a rank makes, for ``new_groups`` to compare."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from meshtrace._torch import frames, patches
from meshtrace.graph_checks.hangs.new_groups import GroupsMade
from meshtrace.graph_checks.hangs.problems import GroupMade
from meshtrace.tracing.rank import RankObserver


class NewGroups(RankObserver):
    goes_on = True

    def installed(self) -> AbstractContextManager[None]:
        self._made: list[GroupMade] = []

        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            def new_group(
                ranks: Iterable[int] | None = None, *args: object, **kwargs: Any
            ) -> object:
                if not kwargs.get("use_local_synchronization"):
                    members = range(dist.get_world_size()) if ranks is None else ranks
                    self._made.append(
                        GroupMade(tuple(sorted(map(int, members))), frames.user_line())
                    )
                return original(ranks, *args, **kwargs)

            return new_group

        return patches.RANK_READS.applied_at("_new_group_with_tag", wrap)

    def report(self) -> GroupsMade:
        splits: dict[tuple[int, ...], list[GroupMade]] = {}
        for split in self.rank.stand_ins.groups.splits:
            splits.setdefault(split.parent, []).append(GroupMade(split.ranks, split.source))
        return GroupsMade(self._made, splits)
