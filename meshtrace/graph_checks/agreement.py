"""Replay the ranks' schedules against each other: ``rank-mismatch`` and ``deadlock``.

A rank starts its calls in order, and stops at a wait until every party has started the matching
call. A send waits for its recv, as it does on NCCL and gloo for all but tiny messages.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from meshtrace.graph_checks.matching import Queue, disagreement, find_queues
from meshtrace.ir import Collective, Finding, Schedule, Trace
from meshtrace.ir.notation import format_group, format_origin, name_ranks, plural

_SPLITS_HINT = "\n  Fake ranks cannot exchange split sizes; if yours do, trace with --real."
_MAX_FINDINGS = 3
_MAX_ROWS = 8


def check_agreement(trace: Trace) -> list[Finding]:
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


def _table(rows: Iterable[tuple[Sequence[int], Sequence[str]]]) -> list[str]:
    """Ranks on the left, what they do on the right."""
    rows = list(rows)
    labels = [name_ranks(ranks) for ranks, _ in rows[:_MAX_ROWS]]
    width = min(max(map(len, labels)), 24)
    lines = [
        f"  {'' if number else label:<{width}}  {line}"
        for label, (_, text) in zip(labels, rows, strict=False)
        for number, line in enumerate(filter(None, text))
    ]
    return lines + [f"  and {len(rows) - _MAX_ROWS} more"] * (len(rows) > _MAX_ROWS)


def _shown(call: Collective) -> tuple[str, str]:
    return f"{call.phase} {call}", format_origin([call])


def _mismatches(queues: Iterable[Queue], schedules: dict[int, Schedule]) -> list[Finding]:
    """The first disagreement of each queue. Those that read alike in parallel groups are one."""
    found: dict[object, tuple[int, str, dict[tuple[str, ...], list[int]], str | None]] = {}
    for queue in queues:
        # Ranks of one schedule share their list of positions, so one of them stands for all.
        lanes = {id(positions): party for party, positions in queue.calls.items()}
        for number in range(max(map(len, queue.calls.values()))):
            calls = _calls_at(queue, lanes.values(), number, schedules)
            first = next(iter(calls.values()))
            if first.kind == "all_to_all":
                calls = _calls_at(queue, queue.calls, number, schedules)
            ended = (
                any(p not in calls and schedules[p[0]].finished for p in queue.calls)
                if len(calls) < len(lanes) or first.kind == "all_to_all"
                else False
            )
            what = disagreement(calls, queue.group)
            if what or ended:
                calls = _calls_at(queue, queue.calls, number, schedules)
                rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
                for party in queue.calls:
                    if party in calls:
                        rows[_shown(calls[party])].append(party[0])
                    elif schedules[party[0]].finished:
                        rows[
                            (f"no matching call: it ends after {plural(number, 'call')} here",)
                        ].append(party[0])
                noun = "transfer" if first.kind in ("send", "recv") else "call"
                problem = f"ranks differ in {what}" if what else "a rank is missing"
                headline = f"{problem} at {noun} {number + 1} over {format_group(first)}"
                when = min(queue.calls[party][number] for party in calls)
                merged = found.setdefault(
                    (headline, frozenset(rows)), (when, headline, {}, first.source)
                )
                for text, ranks in rows.items():
                    merged[2].setdefault(text, []).extend(ranks)
                break
    return [
        Finding.of(
            "rank-mismatch",
            "\n".join([headline, *_table((sorted(set(r)), text) for text, r in rows.items())])
            + (_SPLITS_HINT if "differ in splits" in headline else ""),
            ranks=set(itertools.chain(*rows.values())),
            source=source,
        )
        for _, headline, rows, source in sorted(found.values(), key=lambda each: each[0])
    ][:_MAX_FINDINGS]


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


def _deadlock(queues: Iterable[Queue], schedules: dict[int, Schedule]) -> list[Finding]:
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
    if not circle:
        return []
    stuck = [schedules[rank].collectives[blocked[rank][0]] for rank in circle]
    rows = (
        ([rank], (f"waits for rank {peer} in {_shown(call)[0]}", _shown(call)[1]))
        for rank, peer, call in zip(circle, [*circle[1:], circle[0]], stuck, strict=True)
    )
    headline = f"{name_ranks(sorted(circle))} wait for each other in a circle"
    if len(circle) == 1:
        headline = f"rank {circle[0]} waits for itself"
    message = "\n".join([headline, *_table(rows)])
    return [Finding.of("deadlock", message, ranks=circle, source=stuck[0].source)]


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
