"""Replay the ranks' schedules against each other: ``rank-mismatch`` and ``deadlock``.

A rank starts its calls in order, and stops at a wait until every party has started the matching
call. A send waits for its recv, as it does on NCCL and gloo for all but tiny messages.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from meshtrace.graph_checks.matching import Aspect, Queue, disagreement, find_queues
from meshtrace.ir import Collective, Schedule, Trace
from meshtrace.ir.finding import Problem

_MAX_MISMATCHES = 3


@dataclass(frozen=True, slots=True)
class Mismatch(Problem):
    #: How many calls of the queue went well before this one.
    number: int
    first: Collective
    #: None if the calls fit, and a rank is missing.
    aspect: Aspect | None
    #: Each distinct call with the ranks that make it. None stands for having ended.
    calls: Sequence[tuple[Collective | None, set[int]]]


@dataclass(frozen=True, slots=True)
class Deadlock(Problem):
    #: Each rank waits in its call for the next rank, and the last one for the first.
    circle: Mapping[int, Collective]


def check_agreement(trace: Trace) -> Sequence[Problem]:
    if len(trace.schedules) <= 1 and all(
        _is_symmetric(call) for schedule in trace.schedules for call in set(schedule.collectives)
    ):
        return []
    schedules = {rank: schedule for schedule in trace.schedules for rank in schedule.ranks}
    queues = find_queues(trace)
    return _mismatches(queues, schedules) or _deadlock(queues, schedules)


def _is_symmetric(call: Collective) -> bool:
    """Whether ranks that all make this very call are bound to agree."""
    if call.kind == "all_to_all":
        return call.splits is None and len({t.numel for t in call.inputs + call.outputs}) == 1
    return call.kind not in ("send", "recv")


def _mismatches(queues: Iterable[Queue], schedules: dict[int, Schedule]) -> list[Mismatch]:
    """The first disagreement of each queue. Those that are alike in parallel groups are one."""
    found: dict[Hashable, tuple[int, Mismatch]] = {}
    for queue in queues:
        if (mismatch := _first_mismatch(queue, schedules)) is None:
            continue
        number, rows = mismatch.number, {_look(call): ranks for call, ranks in mismatch.calls}
        when = min(places[number] for places in queue.calls.values() if number < len(places))
        key = (number, mismatch.aspect, mismatch.first.group, frozenset(rows))
        for call, ranks in found.setdefault(key, (when, mismatch))[1].calls:
            ranks.update(rows[_look(call)])
    earliest_first = sorted(found.values(), key=lambda each: each[0])
    return [mismatch for _, mismatch in earliest_first[:_MAX_MISMATCHES]]


def _look(call: Collective | None) -> Hashable:
    """Equal for calls that a reader could not tell apart."""
    return call and (call.signature, call.source, call.module, call.cause)


def _first_mismatch(queue: Queue, schedules: dict[int, Schedule]) -> Mismatch | None:
    # Ranks of one schedule share their list of positions, so one of them stands for all.
    distinct = {id(positions): party for party, positions in queue.calls.items()}.values()
    for number in range(max(map(len, queue.calls.values()))):
        calls = _calls_at(queue, distinct, number, schedules)
        first = next(iter(calls.values()))
        if first.kind == "all_to_all" or len(calls) < len(distinct):
            calls = _calls_at(queue, queue.calls, number, schedules)
            has_ended = any(p not in calls and schedules[p[0]].finished for p in queue.calls)
        else:
            has_ended = False
        if (aspect := disagreement(calls, queue.group)) or has_ended:
            calls = _calls_at(queue, queue.calls, number, schedules)
            rows: dict[Hashable, tuple[Collective | None, set[int]]] = {}
            for party in queue.calls:
                if (call := calls.get(party)) or schedules[party[0]].finished:
                    rows.setdefault(_look(call), (call, set()))[1].add(party[0])
            return Mismatch(number, first, aspect, list(rows.values()))
    return None


def _calls_at(
    queue: Queue, parties: Iterable[tuple[int, str]], number: int, schedules: dict[int, Schedule]
) -> dict[tuple[int, str], Collective]:
    return {
        party: schedules[party[0]].collectives[queue.calls[party][number]]
        for party in parties
        if number < len(queue.calls[party])
    }


@dataclass(slots=True, eq=False)
class _Meeting:
    queue: Queue
    number: int
    absent: int
    sleepers: list[int] = field(default_factory=list)


def _deadlock(queues: Iterable[Queue], schedules: dict[int, Schedule]) -> list[Deadlock]:
    meetings: dict[int, list[_Meeting | None]] = {
        rank: [None] * len(schedule.collectives) for rank, schedule in schedules.items()
    }
    for queue in queues:
        count = max(map(len, queue.calls.values()))
        shared = [_Meeting(queue, number, len(queue.calls)) for number in range(count)]
        for (rank, _), positions in queue.calls.items():
            for position, meeting in zip(positions, shared, strict=False):
                meetings[rank][position] = meeting

    started = dict.fromkeys(schedules, 0)
    #: For each rank and count of started calls: the calls that it then waits for.
    due: dict[int, dict[int, list[int]]] = {rank: defaultdict(list) for rank in schedules}
    blocked: dict[int, tuple[int, _Meeting]] = {}
    ready = deque(schedules)
    while ready:
        rank = ready.popleft()
        blocked.pop(rank, None)
        calls, mine, waits = schedules[rank].collectives, meetings[rank], due[rank]
        while True:
            position = started[rank]
            waiting = waits.pop(position, [])
            while waiting and not ((last := mine[waiting[-1]]) and last.absent):
                waiting.pop()
            if waiting and last:
                waits[position], blocked[rank] = waiting, (waiting[-1], last)
                last.sleepers.append(rank)
                break
            if position == len(calls):
                break
            started[rank] += 1
            if (wait := calls[position].wait) is not None:
                waits[min(position + 1 + wait, len(calls))].append(position)
            if own := mine[position]:
                own.absent -= 1
                if not own.absent:
                    ready.extend(own.sleepers)

    def awaited(rank: int) -> list[int]:
        meeting = blocked[rank][1]
        return [
            peer
            for (peer, _), positions in meeting.queue.calls.items()
            if meeting.number >= len(positions) or positions[meeting.number] >= started[peer]
        ]

    circle = _find_circle({rank: [p for p in awaited(rank) if p in blocked] for rank in blocked})
    stuck = {rank: schedules[rank].collectives[blocked[rank][0]] for rank in circle}
    return [Deadlock(stuck)] if stuck else []


def _find_circle(edges: dict[int, list[int]]) -> list[int]:
    """Ranks that wait only for one that is still at work lead nowhere, and are passed over."""
    dead_ends: set[int] = set()
    for start in sorted(edges):
        path = {start: iter(edges[start])}
        while path:
            rank = next(reversed(path))
            peer = next((p for p in path[rank] if p not in dead_ends), None)
            if peer is None:
                dead_ends.add(rank)
                del path[rank]
            elif peer in path:
                return list(path)[list(path).index(peer) :]
            else:
                path[peer] = iter(edges[peer])
    return []
