"""Which transfer in a peer's dump is the other end of one in a rank's.

The n-th send on a link meets its n-th recv. A dump that has wrapped round does not start at the
first, so both ends are then counted from a collective that both dumps hold.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.summaries import Link, Summary


@dataclass(frozen=True, slots=True)
class OtherEnd:
    rank: int
    #: The link as that rank sees it, and the places of its transfers on it.
    link: Link
    places: Sequence[int]
    #: What to add to an index of ours to get one into ``places``. None if the dumps do not tell.
    offset: int | None


class Links:
    def __init__(self, summaries: Mapping[int, Summary], groups: Mapping[str, Group]) -> None:
        self._summaries, self._groups = summaries, groups
        self.other_end = cache(self._other_end)

    def _other_end(self, rank: int, link: Link) -> OtherEnd | None:
        """Return None if the dumps do not list the group's members."""
        members = self._groups[link.group].members
        if link.peer >= len(members) or rank not in members:
            return None
        peer = members[link.peer]
        back = Link(link.group, "send" if link.kind == "recv" else "recv", members.index(rank))
        if (theirs := self._summaries.get(peer)) is None:
            return OtherEnd(peer, back, (), None)
        ours, places = self._summaries[rank], theirs.transfers.get(back, ())
        if (start := _common_start(ours, theirs)) is None:
            return OtherEnd(peer, back, places, None)
        offset = bisect.bisect(places, start[1]) - bisect.bisect(ours.transfers[link], start[0])
        return OtherEnd(peer, back, places, offset)


def _common_start(ours: Summary, theirs: Summary) -> tuple[int, int] | None:
    """Return a place in each dump, before which both ends have made equally many transfers."""
    if ours.dropped is None:
        return None
    if ours.dropped == theirs.dropped == 0 or theirs.last < 0:
        return -1, -1
    if theirs.dropped is None:
        return None
    found = []
    for name in ours.histories.keys() & theirs.histories.keys():
        own, other = ours.histories[name], theirs.histories[name]
        number = max(own.numbers[0], other.numbers[0])
        here, there = own.place_of(number), other.place_of(number)
        if here is not None and there is not None:
            found.append((here, there))
    return min(found, default=None)
