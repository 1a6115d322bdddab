"""The job's process groups, and how far each member got in them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.records.flight.dumps import members_in
from meshtrace.records.flight.summaries import DEFAULT_GROUP, Summary


@dataclass(eq=False)
class Group:
    name: str
    description: str
    members: tuple[int, ...]
    #: False if its members are only those that were seen to use it.
    is_listed: bool
    #: For each member with a dump, the number of its last collective, and of its last complete one.
    issued: dict[int, int] = field(default_factory=dict)
    completed: dict[int, int] = field(default_factory=dict)


def world_size_of(summaries: Mapping[int, Summary]) -> int:
    """Return the smallest world that fits the dumps.

    On gloo they may not tell of last ranks that left none.
    """
    texts = {members for each in summaries.values() for _, members in each.groups.values()}
    listed = (max(members_in(text), default=0) + 1 for text in texts)
    gathered = (min(each.world_size, MAX_WORLD) for each in summaries.values())
    return max(max(summaries) + 1, *listed, *gathered)


def groups_of(summaries: Mapping[int, Summary], world_size: int) -> dict[str, Group]:
    users: dict[str, list[int]] = defaultdict(list)
    for rank, summary in summaries.items():
        for name in summary.groups:
            users[name].append(rank)
    groups = {}
    for name, ranks in users.items():
        description, text = summaries[ranks[0]].groups[name]
        listed = tuple(range(world_size)) if description == DEFAULT_GROUP else members_in(text)
        group = groups[name] = Group(name, description, listed or tuple(ranks), bool(listed))
        _count(group, {rank: summaries[rank] for rank in group.members if rank in summaries})
    return groups


def _count(group: Group, members: Mapping[int, Summary]) -> None:
    """A dump may lack the calls that have finished, and then only its status counts them.

    The status of ProcessGroupNCCL2 is of no use, since it counts ops that leave no entry.
    """
    name = group.name
    has_transfers = any(name in each.with_transfers for each in members.values())
    is_nccl2 = any(each.is_nccl2 for each in members.values())
    # Some versions of gloo count from 0 in the status, and from 1 in the entries.
    offsets = (
        each.histories[name].numbers[-1] - each.status[name].last_enqueued_collective
        for each in members.values()
        if each.is_gloo and name in each.histories and name in each.status
    )
    offset = next(offsets, 0)
    for rank, summary in members.items():
        issued = completed = 0
        if history := summary.histories.get(name):
            issued, completed = history.numbers[-1], history.completed
            if is_nccl2:
                completed = max(completed, history.numbers[0] - 1)
        is_of_use = summary.dropped != 0 if summary.is_gloo else not (has_transfers or is_nccl2)
        if is_of_use and (status := summary.status.get(name)):
            issued = issued or status.last_enqueued_collective + offset
            completed = max(completed, status.last_completed_collective + offset)
        group.issued[rank], group.completed[rank] = issued, completed
