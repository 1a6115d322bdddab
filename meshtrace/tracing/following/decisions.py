"""How a script's tests part the ranks, and which ranks must run so that each goes every way.

A set of ranks is an integer with one bit for each. This loads no torch.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

RankSet = int
EVERY_RANK: RankSet = -1
#: A test in a loop that parts the ranks in more ways than this is taken to give each its turn.
_MAX_WAYS = 4


class Decision(NamedTuple):
    #: The test and the calls that led to it. It is equal on all ranks.
    place: Hashable
    source: str
    #: The ranks that would get to the test, in sets that go the same way.
    sets: tuple[RankSet, ...]


@dataclass
class _Place:
    source: str
    ways: dict[frozenset[RankSet], None] = field(default_factory=dict)
    #: For True and False: the ranks for which the test ever comes out so.
    ever: dict[Hashable, RankSet] = field(default_factory=lambda: defaultdict(int))


class Decisions:
    """One rank's tests, in the order that it first ran them."""

    def __init__(self) -> None:
        self._places: dict[Hashable, _Place] = {}
        #: The first line whose test comes from the rank's number and cannot be worked out.
        self.unsettled: str | None = None

    def add(
        self, key: Hashable, source: str, sets: Mapping[Hashable, RankSet], by: RankSet
    ) -> None:
        place = self._places.setdefault(key, _Place(source))
        if len(place.ways) <= _MAX_WAYS:
            place.ways[frozenset(filter(None, (ranks & by for ranks in sets.values())))] = None
        for outcome, ranks in sets.items():
            if isinstance(outcome, bool):
                place.ever[outcome] |= ranks & by

    def give_up(self, source: str) -> None:
        self.unsettled = self.unsettled or source

    def summary(self) -> list[Decision]:
        decisions: list[Decision] = []
        for key, place in list(self._places.items()):
            ways: Iterable[Iterable[RankSet]] = place.ways
            if len(place.ways) > _MAX_WAYS:
                everyone = _union(place.ever.values())
                ways = [_refined([everyone], place.ever.values())]
            decisions += (Decision(key, place.source, tuple(sorted(way))) for way in ways)
        return decisions


def _union(sets: Iterable[RankSet]) -> RankSet:
    whole = 0
    for ranks in sets:
        whole |= ranks
    return whole


def _refined(sets: Iterable[RankSet], cuts: Iterable[RankSet]) -> list[RankSet]:
    parts = list(sets)
    for cut in cuts:
        parts = [half for ranks in parts for half in (ranks & cut, ranks & ~cut) if half]
    return parts


def ranks_to_add(
    decisions: Mapping[int, Sequence[Decision]], chosen: Collection[int]
) -> Iterator[tuple[int, str]]:
    """Yield ranks, each with its reason's line, until every test has gone each way that it can.

    ``decisions`` has the tests that each traced rank ran. A way gets one rank at a time, and
    another in the next round if that one did not come to the test.
    """
    traced = _union(1 << rank for rank in decisions)
    taken = _union(1 << rank for rank in chosen)
    ways = list(_ways_not_taken(decisions))
    # If the likeliest rank has run and has not come to the test, that way does not exist.
    closed = {way.key for way in ways if way.nearest[0] & traced}
    for way in ways:
        untried = [each for each in way.nearest if not each & taken]
        if untried and not way.key[1] & taken & ~traced and (way.is_sure or way.key not in closed):
            taken |= (lowest := untried[0] & -untried[0])
            yield lowest.bit_length() - 1, way.source


class _Way(NamedTuple):
    #: The test's place, and the ranks that would go this way.
    key: tuple[Hashable, RankSet]
    source: str
    nearest: list[RankSet]
    #: Whether the nearest ranks agree in all earlier tests with one that came to this test.
    is_sure: bool


def _ways_not_taken(decisions: Mapping[int, Sequence[Decision]]) -> Iterator[_Way]:
    ran: dict[Hashable, RankSet] = defaultdict(int)
    for rank, own in decisions.items():
        for decision in own:
            ran[decision.place] |= 1 << rank
    for rank, own in decisions.items():
        earlier: dict[RankSet, None] = {}
        for place, source, sets in own:
            for ranks in (ranks for ranks in sets if not ranks & ran[place]):
                nearest = _nearest(ranks, earlier)
                is_sure = all(nearest[0] & alike for alike in earlier)
                yield _Way((place, ranks), source, nearest, is_sure)
            for ranks in (ranks for ranks in sets if ranks >> rank & 1):
                earlier[ranks | ~_union(sets)] = None


def kinds_of(decisions: Iterable[Decision], world: int) -> tuple[int, ...]:
    """Return a number for each rank, which is equal for those that all tests send the same way."""
    cuts = {ranks: None for decision in decisions for ranks in decision.sets}
    kinds = [0] * world
    for kind, ranks in enumerate(_refined([(1 << world) - 1], cuts)):
        for member in re.finditer("1", f"{ranks:b}"[::-1]):
            kinds[member.start()] = kind
    return tuple(kinds)


def _nearest(ranks: RankSet, earlier: Iterable[RankSet]) -> list[RankSet]:
    """Return those of the ranks that are most likely to get to a test, as another rank did.

    ``earlier`` has the ranks that went that rank's way at each test before. It is not known which
    of those tests matter, so each set that no other beats in all of them is returned.
    """
    agreed = {0: ranks}
    for bit, alike in enumerate(earlier):
        halves = (((key | 1 << bit, r & alike), (key, r & ~alike)) for key, r in agreed.items())
        agreed = {key: part for pair in halves for key, part in pair if part}
    best: list[int] = []
    for key in sorted(agreed, key=int.bit_count, reverse=True):
        if not any(key & other == key for other in best):
            best.append(key)
    return [agreed[key] for key in best]
