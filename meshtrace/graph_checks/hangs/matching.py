"""Which calls of different ranks are meant to meet, and whether they fit each other.

The n-th collective of each member of a group meets the n-th of the others. The n-th send from one
rank to another meets the n-th recv: on gloo among those with its tag, and on NCCL among those on
its communicator. A rank that was not traced is taken to do what its peers need.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshtrace.ir import Collective, TensorType, Trace
from meshtrace.ir.layout import Layout

#: Under these rules, each pair of ranks has a communicator for its transfers outside a batch.
WITH_PAIRS = ("nccl", "nccl-eager-pairs")


class SplitsDiffer(NamedTuple):
    """In an all_to_all, one rank sends another number of elements than its peer expects."""

    sender: int
    receiver: int
    sent: int | None
    expected: int | None


Aspect = Literal["kind", "dtype", "reduction", "root", "size"] | SplitsDiffer


@dataclass(slots=True, eq=False)
class Queue:
    """The calls that must pair up, in order: a group's collectives, or one direction of a link."""

    group: tuple[int, ...]
    #: Equal for the queues of one process group.
    communicator: Hashable
    #: For each traced party, the positions of its calls in its schedule. A party is a rank; on a
    #: link it is the rank and "send" or "recv", since a rank may send to itself.
    calls: dict[tuple[int, str], list[int]] = field(default_factory=dict)


def has_own_communicator(call: Collective) -> bool:
    """Return whether a call is a transfer on its pair's communicator, and not on the group's."""
    return call.backend in WITH_PAIRS and call.kind in ("send", "recv") and call.batch is None


def _lane(call: Collective) -> int:
    return call.tag if call.backend == "gloo" else has_own_communicator(call)


def find_queues(trace: Trace) -> list[Queue]:
    layout = Layout(trace.mesh, trace.mesh_ranks)
    traced = {rank for schedule in trace.schedules for rank in schedule.ranks}
    queues: dict[Hashable, Queue] = {}
    groups: dict[tuple[int, ...], int] = {}
    numbers: dict[int, int] = {}
    any_source = set()
    for schedule in trace.schedules:
        lanes: dict[Hashable, list[int]] = defaultdict(list)
        for index, call in enumerate(schedule.collectives):
            link = (call.kind, call.peer, _lane(call)) if call.kind in ("send", "recv") else None
            lanes[call.group, call.channel, call.backend, link].append(index)
        for rank in schedule.ranks:
            for positions in lanes.values():
                call = schedule.collectives[positions[0]]
                group = layout.members(call, rank)
                if id(group) not in numbers:  # Hashing a large group for each member is quadratic.
                    numbers[id(group)] = groups.setdefault(group, len(groups))
                communicator = (numbers[id(group)], call.channel, call.backend == "gloo")
                if call.kind not in ("send", "recv"):
                    key, me = communicator, (rank, "")
                    parties: Iterator[tuple[int, str]] = ((member, "") for member in group)
                elif call.peer is None:
                    any_source.add((communicator, rank, _lane(call)))
                    continue
                else:
                    ends = (rank, group[call.peer])[:: 1 if call.kind == "send" else -1]
                    key, me = (communicator, ends[1], _lane(call), ends[0]), (rank, call.kind)  # type: ignore[assignment]
                    parties = zip(ends, ("send", "recv"), strict=True)
                if key not in queues:
                    queues[key] = Queue(
                        group, communicator, {p: [] for p in parties if p[0] in traced}
                    )
                known = queues[key].calls.get(me)
                queues[key].calls[me] = sorted(known + positions) if known else positions
    # Which send a recv from any rank takes is a race, so such links are not judged.
    return [queue for key, queue in queues.items() if key[:3] not in any_source]  # type: ignore[index]


def _sizes(tensors: Sequence[TensorType]) -> tuple[int | None, ...]:
    return tuple(tensor.numel for tensor in tensors)


def _payload(call: Collective) -> Sequence[TensorType]:
    """Return the tensors that must be alike on all members."""
    if call.kind == "recv":
        return call.outputs
    if call.kind == "all_gather":
        uneven = len(call.outputs) > len(call.inputs) == 1 and len(set(_sizes(call.outputs))) > 1
        return call.outputs if uneven else call.inputs
    if call.kind == "reduce_scatter":
        uneven = len(call.inputs) > len(call.outputs) == 1 and len(set(_sizes(call.inputs))) > 1
        return call.inputs if uneven else call.outputs
    return call.outputs if call.kind == "scatter" else call.inputs


def _shares(call: Collective, side: int, members: int) -> list[int | None]:
    """Return the elements that an all_to_all sends to (side 0) or receives from each member."""
    tensors = (call.inputs, call.outputs)[side]
    if len(tensors) != 1:
        return [*_sizes(tensors), *[None] * (members - len(tensors))]
    (tensor,) = tensors
    if call.splits is None:
        return [None if tensor.numel is None else tensor.numel // members] * members
    rest = tensor.sizes[1:]
    row = None if None in rest else math.prod(size or 0 for size in rest)
    shares = [None if rows is None or row is None else rows * row for rows in call.splits[side]]
    return [*shares, *[0] * (members - len(shares))]


def disagreement(calls: dict[tuple[int, str], Collective], group: Sequence[int]) -> Aspect | None:
    """Return what differs among calls that meet."""
    distinct = list({id(call): call for call in calls.values()}.values())
    first = distinct[0]
    for other in distinct[1:]:
        if first.kind != other.kind and {first.kind, other.kind} != {"send", "recv"}:
            return "kind"
        ours, theirs = _payload(first), _payload(other)
        if {tensor.dtype for tensor in ours} != {tensor.dtype for tensor in theirs}:
            return "dtype"
        if first.reduce != other.reduce:
            return "reduction"
        if first.root != other.root:
            return "root"
    if all(call.pickled for call in distinct):
        return None  # The ranks have told each other these sizes.
    if first.kind != "all_to_all":
        payloads = [_sizes(_payload(call)) for call in distinct]
        if len(set(map(len, payloads))) > 1:
            return "size"
        columns = zip(*payloads, strict=True)
        return "size" if any(len(set(column) - {None}) > 1 for column in columns) else None
    shares = {id(c): [_shares(c, side, len(group)) for side in (0, 1)] for c in distinct}
    if len({n for sides in shares.values() for side in sides for n in side} - {None}) <= 1:
        return None
    position = {rank: index for index, rank in enumerate(group)}
    members = [
        (position[rank], shares[id(call)]) for (rank, _), call in calls.items() if rank in position
    ]
    for i, (sends, _) in members:
        for j, (_, receives) in members:
            if None not in (sends[j], receives[i]) and sends[j] != receives[i]:
                return SplitsDiffer(group[i], group[j], sends[j], receives[i])
    return None
