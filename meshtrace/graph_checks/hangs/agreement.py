"""Whether the ranks' schedules fit each other: first call by call, and then in their order."""

from collections.abc import Hashable, Iterable, Sequence

from meshtrace.graph_checks.hangs.deadlocks import find_deadlock
from meshtrace.graph_checks.hangs.matching import Queue, disagreement, find_queues
from meshtrace.graph_checks.hangs.problems import Mismatch, Stranded
from meshtrace.ir import Collective, Schedule, Trace
from meshtrace.ir.finding import Problem

_MAX_MISMATCHES = 3


def find_stranded(trace: Trace) -> list[Stranded]:
    """Return the ranks that did not finish. This is for a trace in which no error says why."""
    return [
        Stranded(each.ranks, next(reversed(each.collectives), None), each.steps is not None)
        for each in trace.schedules
        if not each.finished
    ]


def check_agreement(trace: Trace) -> Sequence[Problem]:
    if len(trace.schedules) <= 1 and all(
        _is_symmetric(call) for schedule in trace.schedules for call in set(schedule.collectives)
    ):
        return []
    schedules = {rank: schedule for schedule in trace.schedules for rank in schedule.ranks}
    queues = find_queues(trace)
    return _mismatches(queues, schedules) or find_deadlock(
        queues, schedules, from_start=not trace.recorded
    )


def _is_symmetric(call: Collective) -> bool:
    """Whether ranks that all make this very call are bound to agree."""
    if call.kind == "all_to_all":
        return call.splits is None and len({t.numel for t in call.inputs + call.outputs}) == 1
    return call.kind not in ("send", "recv")


def _mismatches(queues: Iterable[Queue], schedules: dict[int, Schedule]) -> list[Mismatch]:
    """Return the first disagreement of each queue.

    Those that are alike in parallel groups are one.
    """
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
    """Return a key that is equal for calls which a reader could not tell apart."""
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
            has_steps = next(iter(schedules.values())).steps is not None
            return Mismatch(number, first, aspect, list(rows.values()), has_steps)
    return None


def _calls_at(
    queue: Queue, parties: Iterable[tuple[int, str]], number: int, schedules: dict[int, Schedule]
) -> dict[tuple[int, str], Collective]:
    return {
        party: schedules[party[0]].collectives[queue.calls[party][number]]
        for party in parties
        if number < len(queue.calls[party])
    }
