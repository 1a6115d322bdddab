"""Whether the ranks agree in the steps after the traced ones, and in the script's ending.

A thousand steps are too many calls to compare. But a stretch of steps that leads back to where it
began, and whose like has been compared, can be left out.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import msgspec

from meshtrace.graph_checks.hangs.agreement import check_agreement
from meshtrace.graph_checks.hangs.matching import find_queues
from meshtrace.graph_checks.hangs.problems import Mismatch
from meshtrace.ir import Collective, Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.traces import merge_schedules
from meshtrace.tracing.assembly import calls_on_mesh_of
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.results import Run

#: The kind of step that each rank takes, or None for a rank that has ended.
_Row = tuple[int | None, ...]
#: The calls by which a party is ahead in a queue: each step that they are from, and how many.
_Backlog = tuple[tuple[_Row, int], ...]
#: Ranks that never fall back into step are compared for this many calls each.
_MAX_CALLS = 200_000
#: Once a rank is so many steps ahead of another, no more steps are left out.
_MAX_AHEAD = 64


def check_later_steps(run: Run) -> Sequence[Problem]:
    followed = run.reports(Followed)
    if followed.keys() != set(run.trace.traced_ranks) or not any(
        run.results[rank].was_stopped for rank in followed
    ):
        return ()
    first = next(iter(followed.values()))
    empty = msgspec.structs.replace(run.trace, mesh=dict(first.mesh), mesh_ranks=first.mesh_ranks)
    kinds = {
        rank: [calls_on_mesh_of(first, rank, own, calls) for calls in own.kinds]
        for rank, own in followed.items()
    }
    last = _last_comparable(followed)
    steps = (own.steps[: None if last is None else last + 1] for own in followed.values())
    rows = list(itertools.zip_longest(*steps))
    calls: dict[int, list[Collective]] = {rank: [] for rank in followed}
    unfinished = {
        rank
        for rank, own in followed.items()
        if not own.has_ended or (last is not None and own.left_after is not None)
    }
    for step in _worth_comparing(rows, empty, kinds):
        if max(map(len, calls.values())) > _MAX_CALLS:
            unfinished = set(followed)
            break
        for rank, kind in zip(followed, rows[step], strict=True):
            own = () if kind is None else kinds[rank][kind]
            shown = min(step, followed[rank].left_after or step)
            calls[rank] += (msgspec.structs.replace(call, step=shown) for call in own)
    counts = {rank: own.updates for rank, own in followed.items()}
    schedules = merge_schedules({n: tuple(own) for n, own in calls.items()}, unfinished, counts)
    problems = check_agreement(msgspec.structs.replace(empty, schedules=schedules))
    return [replace(p, is_counted=False) if isinstance(p, Mismatch) else p for p in problems]


def _last_comparable(followed: Mapping[int, Followed]) -> int | None:
    """Return the last step to compare, if the ranks were not all taken out of their loops alike."""
    left = [own for own in followed.values() if own.left_after is not None]
    # A rank that is stuck has taken fewer steps, although its loops were cut as the others' were.
    has_equal_cuts = all(len(set(e)) == 1 for e in zip(*(own.cuts for own in left), strict=False))
    has_equal_cuts &= len({own.left_after for own in left}) == 1
    has_equal_cuts &= not any(own.has_joins for own in left)  # One step may be in two epochs.
    most = max((own.updates for own in left), default=0)
    is_alike = all(own.updates == most or (has_equal_cuts and not own.has_ended) for own in left)
    is_alike &= all(own.has_ended or own.left_after is not None for own in followed.values())
    fewest = min((own.updates for own in left), default=0)
    is_alike &= _rise_alike([own.added_steps for own in left], fewest)
    is_alike &= _rise_alike([own.jumps for own in left], fewest)
    return None if is_alike or not left else min(own.left_after or 0 for own in left) - 1


def _rise_alike(rises: Sequence[Sequence[tuple[int, int]]], done: int) -> bool:
    """Once it has ``done`` its steps, a rank that is stuck may lack further rises, but not all."""
    before = {tuple(each for each in own if each[0] < done) for own in rises}
    are_equal = all(len(set(each)) == 1 for each in zip(*rises, strict=False))
    return are_equal and len(before) < 2 and len(set(map(bool, rises))) < 2


def _worth_comparing(
    rows: Sequence[_Row], empty: Trace, kinds: Mapping[int, Sequence[tuple[Collective, ...]]]
) -> Iterator[int]:
    """Yield the steps that are left once each known round trip is taken out."""

    @cache
    def counts_in(row: _Row) -> Mapping[Hashable, Sequence[int]]:
        """Return how many calls each party puts into each queue."""
        own = {n: () if at is None else kinds[n][at] for n, at in zip(kinds, row, strict=True)}
        queues = find_queues(msgspec.structs.replace(empty, schedules=merge_schedules(own)))
        return {
            (each.group, each.communicator[1:], *each.calls): list(map(len, each.calls.values()))  # type: ignore[index]
            for each in queues
        }

    ahead: dict[Hashable, list[_Backlog]] = {}
    state: Hashable = None
    known: set[Hashable] = set()
    #: The known steps since the last new one, by the state before each.
    waiting: dict[Hashable, int] = {}
    for step, row in enumerate(rows):
        before = state
        for key, counts in counts_in(row).items():
            if key in ahead or min(counts) != max(counts):
                backlogs = _after(ahead.pop(key, [()] * len(counts)), row, counts)
                ahead |= {key: backlogs} if any(backlogs) else {}
        if any(len(each) > _MAX_AHEAD for backlogs in ahead.values() for each in backlogs):
            yield from (*waiting.values(), *range(step, len(rows)))
            return
        state = hash((row, frozenset((key, *each) for key, each in ahead.items())))
        waiting[before] = step
        if (before, state) not in known:
            known.add((before, state))
            yield from waiting.values()
            waiting.clear()
        while state in waiting:
            waiting.popitem()
    yield from waiting.values()


def _after(backlogs: Sequence[_Backlog], row: _Row, counts: Sequence[int]) -> list[_Backlog]:
    """Add a step's calls to a queue, and take out those that all parties have now made."""
    longer = [(*each, (row, count)) for each, count in zip(backlogs, counts, strict=True)]
    matched = min(sum(count for _, count in each) for each in longer)

    def rest(backlog: _Backlog) -> Iterator[tuple[_Row, int]]:
        end = -matched
        for kind, count in backlog:
            if (left := min(count, end := end + count)) > 0:
                yield kind, left

    return [tuple(rest(each)) for each in longer]
