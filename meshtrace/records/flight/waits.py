"""Who waits for whom, and at which ranks all those waits end.

A rank stands at its first call that has not finished. The others are queued behind that one, since
the CPU runs ahead of the GPU. So a call waits for each member that has not issued it or, on NCCL,
that stands at an earlier call. A batch of transfers waits for all its peers.
docs/reference/checks.md has the rules in full.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.links import Links, OtherEnd
from meshtrace.records.flight.standing import find_standing
from meshtrace.records.flight.summaries import Call, Summary

#: Why a rank is a culprit: it has no call left, its peers completed what it lists as unfinished,
#: it left no dump, it is behind in a call that all have issued, or it is part of a circle.
Reason = Literal["idle", "stale", "silent", "behind", "circle"]
_Progress = Literal["late", "unsure", "silent", "come", "through"]
#: A member can finish one of these before another has come.
_ROOTED = ("broadcast", "reduce", "scatter", "gather")


@dataclass(eq=False)
class Meeting:
    """One call, with the ranks that stand at it and those that they wait for."""

    group: Group
    calls: dict[int, Call] = field(default_factory=dict)
    absent: Sequence[int] = ()
    #: For transfers: the peers that stand at their other ends, and may be held up there by others.
    partners: Sequence[int] = ()
    #: Members without a dump that may well stand here too.
    presumed: list[int] = field(default_factory=list)

    @property
    def awaited(self) -> list[int]:
        return [*self.absent, *self.partners]


@dataclass(frozen=True)
class Hang:
    culprits: Mapping[int, Reason]
    #: By their distance from the culprits.
    chain: Sequence[Sequence[Meeting]]
    #: The call at which each waiting rank stands.
    standing: Mapping[int, Call]


def find_hang(summaries: Mapping[int, Summary], groups: Mapping[str, Group]) -> Hang | None:
    links, trusted = Links(summaries, groups), dict[int, int]()
    while standing := find_standing(summaries, groups, links, trusted):
        hang = _Waits(summaries, groups, links, standing).hang()
        circle = (rank for rank, reason in hang.culprits.items() if reason == "circle")
        presumed = (rank for rank in circle if standing[rank].is_presumed)
        if not (doubted := [n for n in presumed if standing[n].place > trusted.get(n, -1)]):
            return hang
        # A presumed wait proves no deadlock. Take back that of the rank which did least after it.
        rank = min(doubted, key=lambda rank: summaries[rank].last - standing[rank].place)
        trusted[rank] = standing[rank].place
    return None


class _Waits:
    def __init__(
        self,
        summaries: Mapping[int, Summary],
        groups: Mapping[str, Group],
        links: Links,
        standing: Mapping[int, Call],
    ) -> None:
        self._summaries, self._links, self.standing = summaries, links, standing
        self._is_gloo = any(each.is_gloo for each in summaries.values())
        self._most = {n: max(each.completed.values(), default=0) for n, each in groups.items()}
        meetings: dict[Hashable, Meeting] = {}
        self._at: dict[int, Meeting] = {}
        for rank, call in self.standing.items():
            key = (call.group, call.number) if call.peer is None else rank
            self._at[rank] = meetings.setdefault(key, Meeting(groups[call.group]))
            self._at[rank].calls[rank] = call
        self._meetings = list(meetings.values())
        for meeting in self._meetings:
            rank, call = next(iter(meeting.calls.items()))
            if call.peer is None:
                meeting.absent = self._absent(meeting, call)
            else:
                meeting.absent, meeting.partners = self._peers(rank, call)
        self._wait_for_partners()

    def _peers(self, rank: int, call: Call) -> tuple[list[int], list[int]]:
        """Return the peers that have not come to a transfer or a batch, and those that have."""
        peers: dict[_Progress, set[int]] = defaultdict(set)
        for link, places in self._summaries[rank].transfers.items():
            index = bisect.bisect(places, call.places[-1]) - 1
            is_in_call = index >= 0 and places[index] >= call.place
            if is_in_call and (other := self._links.other_end(rank, link)):
                peers[self._progress(other, index)].add(other.rank)
        absent = peers["late"] | peers["unsure"] | (set() if peers["late"] else peers["silent"])
        if not absent and not peers["come"]:
            absent = peers["through"]
        return sorted(absent), sorted(peers["come"] - absent)

    def _progress(self, other: OtherEnd, index: int) -> _Progress:
        """Return how far a peer is with the other end of a link's transfer."""
        if other.rank not in self._summaries:
            return "silent"
        theirs = self.standing.get(other.rank)
        passed = bisect.bisect_left(other.places, theirs.place) if theirs else len(other.places)
        if theirs and passed < len(other.places) and other.places[passed] in theirs.places:
            return "come"
        if other.offset is None:
            return "unsure"
        return "through" if index + other.offset < passed else "late"

    def _wait_for_partners(self) -> None:
        """A transfer to which both ends have come waits for the end whose batch lacks a peer."""
        beside: dict[int, list[Meeting]] = defaultdict(list)
        for meeting in self._meetings:
            for rank in meeting.partners:
                beside[rank].append(meeting)
        ranks = [rank for rank, meeting in self._at.items() if meeting.absent]
        for rank in ranks:
            for meeting in (each for each in beside[rank] if not each.absent):
                meeting.absent = [rank]
                ranks += meeting.calls

    def _absent(self, meeting: Meeting, call: Call) -> list[int]:
        """Return the members that have not come to a collective.

        A member without a dump is blamed only if all others have come.
        """
        group = meeting.group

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
            for rank in () if meeting.calls.keys() <= culprits else meeting.awaited:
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
        knot = [meeting]
        for each in knot:
            knot += (self._at[rank] for rank in each.partners if self._at[rank] not in knot)
        return knot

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
