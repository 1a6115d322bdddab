"""Finding a call of a dump in a trace of the same job."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from meshtrace.ir import Collective, Schedule, Trace
from meshtrace.ir.layout import Layout
from meshtrace.records.flight.dumps import DumpEntry, call_named
from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.numbering import Numbered, Numbering, Part, fit

#: So many of a group's calls on each side of one are held against the trace.
_CONTEXT = 32
#: A dump's calls, by their distance from the one that is looked for.
_Around = Mapping[int, Sequence[Part]]


class Found(NamedTuple):
    #: How many calls around it match.
    score: int
    step: int | None
    #: The calls of the trace that it may be.
    calls: Sequence[Collective]


def find_in_trace(
    trace: Trace, rank: int, group: Group, entries: Sequence[DumpEntry], place: int
) -> Found | None:
    of_transfers = call_named(entries[place].profiling_name)[1] is not None
    numbering, number = (
        Numbering(entries, group.name, of_transfers=of_transfers),
        entries[place].number,
    )
    if number not in numbering.parts:
        return None
    near = (n for n in numbering.parts if -_CONTEXT <= n - number < _CONTEXT)
    around = {n - number: numbering.parts[n] for n in near}
    within = numbering.places[number].index(place)
    found = (
        _Queue(list(numbering.of_trace(calls)), steps).find(around, number, within)
        for calls, steps in _on_the_group(trace, rank, group, of_transfers=of_transfers)
    )
    best = max(found, default=None, key=lambda each: (each.score, each.step is not None))
    return best if best and best.calls else None


class _Queue:
    """A trace's calls on one group. Its last step stands for all later ones."""

    def __init__(self, calls: Sequence[Numbered], steps: int | None) -> None:
        self._calls = [each for each in calls if each.calls[0].step <= (steps or 1)]
        self._period = sum(each.calls[0].step == (steps or 1) for each in calls)
        self._is_counted = bool(steps)

    def _at(self, index: int) -> tuple[Numbered, int] | None:
        """Return what has a number, and its step."""
        if index < 0 or (index >= len(self._calls) and not self._period):
            return None
        later = max(0, (index - len(self._calls)) // (self._period or 1) + 1)
        found = self._calls[index - later * self._period]
        return found, found.calls[0].step + later

    def _score(self, around: _Around, index: int) -> int:
        """Return how many calls match without a break, on both sides.

        None does unless the middle does.
        """
        score = 0
        for offsets in (
            sorted((n for n in around if n <= 0), reverse=True),
            sorted(n for n in around if n > 0),
        ):
            for offset in offsets:
                found = self._at(index + offset)
                if found is None or not fit(around[offset], found[0].parts):
                    break
                score += 1
            if not score:
                break
        return score

    def find(self, around: _Around, number: int, within: int) -> Found:
        """Look for the entry at ``within`` among those of a number.

        The count gives the step only if the calls before it bear that out. A job that also
        evaluates or saves has made more calls than its steps have.
        """

        def call_of(found: Numbered) -> Collective:
            return found.calls[min(within, len(found.calls) - 1)]

        indices = range(len(self._calls) + _CONTEXT * bool(self._period) + self._period)
        scores = {index: self._score(around, index) for index in indices}
        best = max(scores.values(), default=0)
        counted = self._at(number - 1) if self._is_counted else None
        if counted and self._score(around, number - 1) >= max(best, sum(n <= 0 for n in around)):
            return Found(max(best, 1), counted[1], [call_of(counted[0])])
        found = (self._at(index) for index, score in scores.items() if score == best > 0)
        return Found(best, None, [call_of(each[0]) for each in found if each])


def _on_the_group(
    trace: Trace, rank: int, group: Group, *, of_transfers: bool
) -> Iterator[tuple[list[Collective], int | None]]:
    """Yield the calls on each group of the trace that has these members, and the trace's steps.

    A rank that was not traced may be of any kind that was.
    """
    layout, members = Layout(trace.mesh, trace.mesh_ranks), set(group.members)

    @cache
    def is_the_group(call: Collective) -> bool:
        theirs = set(layout.members(call, rank))
        return theirs == members if group.is_listed else theirs >= members

    def by_group(schedule: Schedule) -> dict[Hashable, list[Collective]]:
        calls: dict[Hashable, list[Collective]] = defaultdict(list)
        for call in schedule.collectives:
            if (call.peer is not None) == of_transfers and is_the_group(call):
                calls[call.group, call.channel].append(call)
        return calls

    own = [each for each in trace.schedules if rank in each.ranks]
    for schedule in own or trace.schedules:
        yield from ((calls, schedule.steps) for calls in by_group(schedule).values())
