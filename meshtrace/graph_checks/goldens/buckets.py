"""Calls that one schedule has apart, and the other as one bucket."""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from meshtrace.ir import Collective
from meshtrace.ir.collective import unbucketed

_JOINABLE = ("all_gather", "all_reduce", "reduce_scatter")
#: So many calls are tried as the first member of a bucket that does not list its members,
#: and it has at most so many.
_MAX_STARTS, _MAX_MEMBERS = 8, 1024


def find_buckets(
    apart: Sequence[Collective], joined: Sequence[Collective], free: tuple[set[int], set[int]]
) -> Iterator[tuple[list[int], int]]:
    """Yield the places of each bucket's members, and its own.

    It takes them out of the ``free`` ones.

    A golden lists no members, and symbolic ones have no sizes. Then they are a run of calls that
    send as many elements.
    """
    apart_lanes, joined_lanes = _lanes(apart, free[0]), _lanes(joined, free[1])
    lanes = {lane: each for lane, each in apart_lanes.items() if lane in joined_lanes}
    alike: dict[Hashable, deque[int]] = defaultdict(deque)
    growth = {}
    for lane, indices in lanes.items():
        for index in indices:
            alike[apart[index].signature].append(index)
        before = sum(_elements(apart[index]) for index in indices)
        growth[lane] = sum(_elements(joined[index]) for index in joined_lanes[lane]) - before
    for index in sorted(index for lane in lanes for index in joined_lanes[lane]):
        bucket = joined[index]
        queues = [alike[member.signature] for member in unbucketed(bucket)]
        if bucket.members and all(queues):
            members = [queue.popleft() for queue in queues if queue]
        elif growth[_lane(bucket)]:
            continue  # Calls that have doubled in size would pass for buckets of two.
        else:
            members = _run_of(bucket, apart, lanes[_lane(bucket)])
        if len(members) > 1 and free[0].issuperset(members):
            free[0].difference_update(members)
            free[1].remove(index)
            yield members, index


def _lanes(calls: Sequence[Collective], indices: set[int]) -> dict[Hashable, deque[int]]:
    """A bucket and its members are in one lane."""
    lanes: dict[Hashable, deque[int]] = defaultdict(deque)
    for index in sorted(indices):
        lanes[_lane(calls[index])].append(index)
    return lanes


def _lane(call: Collective) -> Hashable:
    return call.phase, call.kind, call.group, call.call_attributes


def _elements(call: Collective) -> int:
    return sum(tensor.numel or 0 for tensor in call.inputs)


def _run_of(bucket: Collective, calls: Sequence[Collective], lane: deque[int]) -> list[int]:
    """A bucket is flat, or has a tensor for each member."""
    is_flat = len(bucket.inputs) > 1 or all(len(each.shape) == 1 for each in bucket.inputs)
    wanted = _elements(bucket) if is_flat and bucket.kind in _JOINABLE else 0
    for start in range(min(len(lane), _MAX_STARTS) if wanted else 0):
        total, run = 0, list[int]()
        for index in itertools.islice(lane, start, start + _MAX_MEMBERS):
            if total >= wanted:
                break
            total += _elements(calls[index])
            run.append(index)
        if total == wanted and len(run) > 1:
            for _ in range(start + len(run)):
                lane.popleft()
            return run
    return []
