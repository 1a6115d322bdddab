"""Who waits for whom, and at which ranks all those waits end.

A rank stands at its first call that has not finished. The others are queued behind that one, since
the CPU runs ahead of the GPU. So a call waits for each member that has not issued it or, on NCCL,
that stands at an earlier call. docs/hangs.md has the rules in full.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshtrace.ir.collective import CollectiveKind
from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.summaries import Call, Summary

#: Why a rank is a culprit: it has no call left, its peers completed what it lists as unfinished,
#: it left no dump, it is behind in a call that all have issued, or it is part of a circle.
Reason = Literal["idle", "stale", "silent", "behind", "circle"]
#: A member can finish one of these before another has come.
_ROOTED = ("broadcast", "reduce", "scatter", "gather")


@dataclass(eq=False)
class Meeting:
    """One call, with the ranks that stand at it and those that they wait for."""

    group: Group
    calls: dict[int, Call] = field(default_factory=dict)
    absent: Sequence[int] = ()
    #: Members without a dump that may well stand here too.
    presumed: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Hang:
    culprits: Mapping[int, Reason]
    #: By their distance from the culprits.
    chain: Sequence[Sequence[Meeting]]
    #: The call at which each waiting rank stands.
    standing: Mapping[int, Call]


def find_hang(summaries: Mapping[int, Summary], groups: Mapping[str, Group]) -> Hang | None:
    waits = _Waits(summaries, groups)
    return waits.hang() if waits.standing else None


class _Waits:
    def __init__(self, summaries: Mapping[int, Summary], groups: Mapping[str, Group]) -> None:
        self._summaries, self._groups = summaries, groups
        self._is_gloo = any(each.is_gloo for each in summaries.values())
        self._least = {n: min(each.issued.values(), default=0) for n, each in groups.items()}
        self._most = {n: max(each.completed.values(), default=0) for n, each in groups.items()}
        firsts = {
            n: min(self._open(n), key=lambda each: each.place, default=None) for n in summaries
        }
        self.standing = {rank: first for rank, first in firsts.items() if first}
        meetings: dict[Hashable, Meeting] = {}
        self._at: dict[int, Meeting] = {}
        for rank, call in self.standing.items():
            key = (call.group, call.number) if call.peer is None else rank
            self._at[rank] = meetings.setdefault(key, Meeting(groups[call.group]))
            self._at[rank].calls[rank] = call
        self._meetings = list(meetings.values())
        for meeting in self._meetings:
            meeting.absent = self._absent(meeting)

    def _open(self, rank: int) -> Iterator[Call]:
        """On gloo a call that timed out looks finished. But then a peer never issued it."""
        summary = self._summaries[rank]
        yield from summary.unfinished
        if not self._is_gloo:
            return
        for name, history in summary.histories.items():
            index = bisect.bisect_right(history.numbers, self._least[name])
            if index < len(history.numbers):
                yield Call(history.places[index], name, None, history.numbers[index])
        for (name, kind, peer), places in summary.transfers.items():
            call = Call(0, name, kind, 0, peer)
            other, answer = self._other_end(rank, call)
            theirs = self._summaries.get(other)
            if theirs and summary.dropped == theirs.dropped == 0:
                unanswered = places[len(theirs.transfers.get(answer, ())) :]
                yield from (call._replace(place=place) for place in unanswered[:1])

    def _other_end(self, rank: int, call: Call) -> tuple[int, tuple[str, CollectiveKind, int]]:
        """Return the peer of a transfer, and the group, kind and peer of its own side of it."""
        members, peer = self._groups[call.group].members, call.peer or 0
        if peer >= len(members) or rank not in members:
            return -1, ("", "send", -1)
        kind: CollectiveKind = "send" if call.kind == "recv" else "recv"
        return members[peer], (call.group, kind, members.index(rank))

    def _absent(self, meeting: Meeting) -> list[int]:
        """Return the members that have not come to a call.

        A member without a dump is blamed only if all others have come.
        """
        group, (rank, call) = meeting.group, next(iter(meeting.calls.items()))
        if call.peer is not None:
            other, answer = self._other_end(rank, call)
            theirs = self.standing.get(other)
            has_come = theirs is not None and (theirs.group, theirs.kind, theirs.peer) == answer
            return [] if has_come or other < 0 else [other]

        def is_on_its_way(member: int) -> bool:
            is_through = self._is_gloo or group.completed[member] >= call.number
            return not is_through and member not in meeting.calls

        absent = [n for n, last in group.issued.items() if last < call.number or is_on_its_way(n)]
        absent = absent or [member for member in group.members if member not in self._summaries]
        if not absent and not group.is_listed:  # A member that never used the group is not known.
            return [n for n in self._summaries if n not in self.standing and n not in group.issued]
        return absent

    def _is_stale(self, rank: int) -> bool:
        """Whether its peers could not have got as far as they did without it."""
        if self._is_gloo:
            return False
        for call in self._summaries[rank].unfinished:
            lead = self._most[call.group] - call.number
            is_last = not lead and call == self.standing[rank] and not self._at[rank].absent
            if call.peer is None and call.kind not in _ROOTED and (lead > 0 or is_last):
                return True
        return False

    def hang(self) -> Hang:
        culprits: dict[int, Reason] = {n: "stale" for n in self.standing if self._is_stale(n)}
        waiting: dict[int, set[int]] = defaultdict(set)
        for meeting in self._meetings:
            if not meeting.calls.keys() <= culprits.keys():
                for rank in (each for each in meeting.absent if each not in self.standing):
                    waiting[rank].update(meeting.calls)
        culprits |= {rank: "idle" for rank in waiting if rank in self._summaries}
        held_up = [each for layer in self._chain(set(culprits), ())[0] for each in layer]
        for rank in sorted(waiting.keys() - self._summaries.keys()):
            # Its silence needs no cause of its own if one of its groups is held up by another rank.
            others = (each for each in held_up if waiting[rank].isdisjoint(each.absent))
            if found := next(
                (m for m in others if rank in m.group.members and rank not in m.absent), None
            ):
                found.presumed.append(rank)
            else:
                culprits[rank] = "silent"
        ends: list[Meeting] = []
        chain, reached = self._chain(set(culprits), ())
        for meeting in self._meetings:
            if not meeting.calls.keys() <= reached:
                ends += (knot := self._knot(meeting))
                culprits |= self._blamed(knot)
                chain, reached = self._chain(set(culprits), ends)
        return Hang(dict(sorted(culprits.items())), chain, self.standing)

    def _chain(
        self, culprits: set[int], ends: Sequence[Meeting]
    ) -> tuple[list[list[Meeting]], set[int]]:
        """Return the waits in layers, outwards from the culprits and from the calls that wait for
        nobody.
        """
        held_up: dict[int, list[Meeting]] = defaultdict(list)
        for meeting in self._meetings:
            for rank in meeting.absent if not meeting.calls.keys() <= culprits else ():
                held_up[rank].append(meeting)
        chain: list[list[Meeting]] = []
        reached, ranks, seen = set(culprits), sorted(culprits), set[Meeting]()
        while layer := dict.fromkeys(
            each for each in (*ends, *(m for n in ranks for m in held_up[n])) if each not in seen
        ):
            seen.update(layer)
            chain.append(list(layer))
            ranks = [rank for m in layer for rank in (*m.calls, *m.presumed) if rank not in reached]
            reached.update(ranks)
        return chain, reached

    def _knot(self, meeting: Meeting) -> list[Meeting]:
        """Return where the waits from here end: at a call that all have come to, or in a circle."""
        path: dict[Meeting, None] = {}
        while meeting not in path and meeting.absent:
            path[meeting] = None
            meeting = self._at[meeting.absent[0]]
        if meeting in path:
            return list(path)[list(path).index(meeting) :]
        rank, call = next(iter(meeting.calls.items()))
        other = -1 if call.peer is None else self._other_end(rank, call)[0]
        return [meeting, self._at[other]] if other in self._at else [meeting]

    def _blamed(self, knot: Sequence[Meeting]) -> dict[int, Reason]:
        calls = {rank: call for meeting in knot for rank, call in meeting.calls.items()}
        if knot[0].absent:
            fewest = min(len(meeting.absent) for meeting in knot)
            blamed = (rank for each in knot if len(each.absent) == fewest for rank in each.absent)
            return {rank: "circle" for rank in blamed if rank in calls}
        # Those whose kernel has not started, or else whose CPU has stopped before the others'.
        late = [rank for rank, call in calls.items() if not call.has_started]
        if not 0 < len(late) < len(calls):
            issued = {rank: knot[0].group.issued.get(rank, 0) for rank in calls}
            least = min(issued.values())
            late = [rank for rank in calls if issued[rank] == least]
        is_everyone = len(late) == len(self._summaries)
        return {} if is_everyone else dict.fromkeys(late, "behind")
