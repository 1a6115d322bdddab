"""The first collective at which a group's members asked for different things."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from meshtrace.records.flight.groups import Group
from meshtrace.records.flight.summaries import UNKNOWN, Summary


@dataclass(frozen=True)
class Disagreement:
    group: Group
    number: int
    #: The ranks that agree, each with the call's place in its dump. The fewest come first.
    sides: list[dict[int, int]]

    @property
    def culprits(self) -> list[int]:
        """All but the largest side. If no side is largest, none can be told to be right."""
        is_tie = len(self.sides[-1]) == len(self.sides[-2])
        return sorted(rank for side in self.sides[: None if is_tie else -1] for rank in side)


def find_disagreements(
    summaries: Mapping[int, Summary], groups: Mapping[str, Group]
) -> list[Disagreement]:
    """Return the calls in which members differ.

    One that comes after another on any rank is only its effect, and is left out.
    """
    found = [each for group in groups.values() for each in _first_in(group, summaries)]
    first: dict[int, int] = {}
    for rank, place in (pair for each in found for side in each.sides for pair in side.items()):
        first[rank] = min(place, first.get(rank, place))
    causes = [d for d in found if all(first[n] == at for side in d.sides for n, at in side.items())]
    return causes or found[:1]


def _first_in(group: Group, summaries: Mapping[int, Summary]) -> Iterator[Disagreement]:
    histories = {
        rank: history
        for rank in group.issued
        if (history := summaries[rank].histories.get(group.name))
    }
    distinct = {(h.numbers.tobytes(), h.signatures.tobytes()): h for h in histories.values()}
    usual: dict[int, int] = {}
    differing = (
        number
        for history in distinct.values()
        for number, signature in zip(history.numbers, history.signatures, strict=True)
        if signature != UNKNOWN and usual.setdefault(number, signature) != signature
    )
    if (number := min(differing, default=None)) is None:
        return
    sides: dict[int, dict[int, int]] = defaultdict(dict)
    for rank, history in histories.items():
        index = bisect.bisect_left(history.numbers, number)
        if index < len(history.numbers) and history.numbers[index] == number:
            sides[history.signatures[index]][rank] = history.places[index]
    sides.pop(UNKNOWN, None)
    yield Disagreement(group, number, sorted(sides.values(), key=len))
