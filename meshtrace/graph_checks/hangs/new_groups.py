"""Whether all ranks make the same groups.

They must, since torch names a group by its count, and NCCL may split it off another group.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshtrace.graph_checks.hangs.problems import GroupMade, GroupsDiffer, SplitMissed
from meshtrace.tracing.results import Run

_Rows = dict[GroupMade | None, list[int]]


@dataclass(frozen=True, slots=True)
class GroupsMade:
    #: A rank's calls of ``new_group`` without ``use_local_synchronization``, in order.
    calls: Sequence[GroupMade]
    #: By a communicator's members: the group that the rank got from each split of it.
    splits: Mapping[tuple[int, ...], Sequence[GroupMade]]


def check_new_groups(run: Run) -> Iterator[GroupsDiffer | SplitMissed]:
    reports = run.reports(GroupsMade)
    for number, rows in _side_by_side(run, {n: each.calls for n, each in reports.items()}):
        if len({call and call.ranks for call in rows}) > 1:
            yield GroupsDiffer(number, list(rows.items()))
            return
    for parent in dict.fromkeys(parent for each in reports.values() for parent in each.splits):
        members = set(parent)
        splits = {n: each.splits.get(parent, ()) for n, each in reports.items() if n in members}
        for number, rows in _side_by_side(run, splits):
            if not _is_one_split(rows):
                yield SplitMissed(parent, number, list(rows.items()))
                return


def _side_by_side(run: Run, made: Mapping[int, Sequence[GroupMade]]) -> Iterator[tuple[int, _Rows]]:
    """Yield the ranks' n-th calls. None stands for a rank that ends without one."""
    for number, calls in enumerate(itertools.zip_longest(*made.values())):
        rows: _Rows = defaultdict(list)
        for rank, call in zip(made, calls, strict=True):
            if call is not None or run.results[rank].has_ended:
                rows[call].append(rank)
        yield number, rows


def _is_one_split(rows: _Rows) -> bool:
    """Return whether every rank has come, and the members of each new group all ask for it."""
    asked = {rank: call.ranks for call, ranks in rows.items() if call for rank in ranks}
    groups = set(asked.values())
    return None not in rows and all(asked.get(n, each) == each for each in groups for n in each)
