"""Which items two sequences share, in order.

This is Myers' O(ND) difference algorithm. Where it departs: after ``_MAX_EDITS`` edits it keeps
the path that got furthest and starts again from there, so that time stays linear in the input.
A sequence that dwarfs the other is not worth even that, and is matched greedily.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence

_MAX_EDITS = 128
_LARGE_SURPLUS = 10_000


def align(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Return increasing pairs ``(i, j)`` with ``old[i] == new[j]``.

    >>> align("abc", "acx")
    [(0, 0), (2, 1)]
    """
    shared = {item: number for number, item in enumerate(set(old).intersection(new))}
    old_places = [index for index, item in enumerate(old) if item in shared]
    new_places = [index for index, item in enumerate(new) if item in shared]
    a = [shared[old[index]] for index in old_places]
    b = [shared[new[index]] for index in new_places]
    pairs: list[tuple[int, int]] = []
    x = y = 0
    if len(a) > 2 * len(b) + _LARGE_SURPLUS:
        return [(old_places[i], new_places[j]) for j, i in _greedy(b, a)]
    if len(b) > 2 * len(a) + _LARGE_SURPLUS:
        return [(old_places[i], new_places[j]) for i, j in _greedy(a, b)]
    while x < len(a) and y < len(b):
        x, y = _advance(a, b, x, y, pairs)
    return [(old_places[i], new_places[j]) for i, j in pairs]


def _greedy(short: list[int], long: list[int]) -> list[tuple[int, int]]:
    places: dict[int, list[int]] = defaultdict(list)
    for index, item in enumerate(long):
        places[item].append(index)
    pairs: list[tuple[int, int]] = []
    for index, item in enumerate(short):
        after = bisect.bisect_right(places[item], pairs[-1][1] if pairs else -1)
        pairs += ((index, place) for place in places[item][after : after + 1])
    return pairs


#: A run of matches on one diagonal: where it starts and ends in ``a``, and the run before it.
_Run = tuple[int, int, int, "_Run | None"]


def _advance(
    a: list[int], b: list[int], x: int, y: int, pairs: list[tuple[int, int]]
) -> tuple[int, int]:
    def slide(start: int, diagonal: int, before: _Run | None) -> _Run:
        end, limit = start, min(len(a), len(b) + diagonal)
        while end < limit and a[end] == b[end - diagonal]:
            end += 1
        return (start, end, diagonal, before)

    goal = len(a) - len(b)
    front = {x - y: slide(x, x - y, None)}
    for _ in range(_MAX_EDITS):
        if goal in front and front[goal][1] == len(a):
            break
        starts: dict[int, tuple[int, _Run]] = {}
        for diagonal, run in front.items():
            for moved, start in ((diagonal + 1, run[1] + 1), (diagonal - 1, run[1])):
                inside = start <= len(a) and start - moved <= len(b)
                if inside and (moved not in starts or start > starts[moved][0]):
                    starts[moved] = (start, run)
        front = {moved: slide(start, moved, run) for moved, (start, run) in starts.items()}

    best = max(front.values(), key=lambda run: (2 * run[1] - run[2], -abs(run[2] - goal)))
    found: list[tuple[int, int]] = []
    step: _Run | None = best
    while step:
        start, end, diagonal, step = step
        found += ((i, i - diagonal) for i in range(end - 1, start - 1, -1))
    pairs += reversed(found)
    return best[1], best[1] - best[2]
