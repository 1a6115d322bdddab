"""Where a schedule waits, written so that one more call changes no other line of a golden.

A call whose wait is not at once joins a list of pending calls. The line ``wait`` stands for the
wait for the oldest of them, and ``wait 3`` for the third oldest.
"""

import bisect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import msgspec

from meshtrace.ir import Collective
from meshtrace.ir.notation import WaitLine

#: While a golden is read: the ``wait`` of a call whose wait line is still to come.
PENDING = 1


def wait_points(calls: Sequence[Collective]) -> list[int | None]:
    """Return for each call the index of the last call that starts before its wait."""
    last = len(calls) - 1
    return [
        None if call.wait is None else min(index + call.wait, last)
        for index, call in enumerate(calls)
    ]


def with_wait_lines(calls: Sequence[Collective]) -> Iterator[Collective | WaitLine]:
    pending: list[int] = []
    due: dict[int, list[int]] = defaultdict(list)
    for index, (call, point) in enumerate(zip(calls, wait_points(calls), strict=True)):
        yield call
        if point is not None and (call.asynchronous or call.wait):
            pending.append(index)
            due[point].append(index)
        for awaited in due.pop(index, ()):
            position = bisect.bisect_left(pending, awaited)
            del pending[position]
            yield WaitLine(call.phase, position + 1, call.step)


def without_wait_lines(items: Sequence[Collective | int]) -> tuple[Collective, ...]:
    """The reverse of ``with_wait_lines``, with the number of each wait line in its place."""
    calls: list[Collective] = []
    pending: deque[int] = deque()
    waited: dict[tuple[int, int], Collective] = {}
    for item in items:
        if not isinstance(item, int):
            pending += [len(calls)] * (item.wait == PENDING)
            calls.append(item)
            continue
        if item > len(pending):
            raise ValueError(f"a `wait` after call {len(calls):,} has no pending call to wait for")
        index = pending[item - 1]
        del pending[item - 1]
        key = (id(calls[index]), len(calls) - index - 1)
        if key not in waited:
            waited[key] = msgspec.structs.replace(calls[index], wait=key[1])
        calls[index] = waited[key]
    if pending:
        raise ValueError(f"call {pending[0] + 1:,} needs a `wait` line, or the word `unwaited`")
    return tuple(calls)


def moved_waits(
    old: Sequence[Collective], new: Sequence[Collective], pairs: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return the paired calls whose waits are on different sides of another paired call."""
    if all(call.wait == 0 for side in (old, new) for call in side):
        return []
    points = wait_points(old), wait_points(new)
    paired = [i for i, _ in pairs], [j for _, j in pairs]

    def place(side: int, index: int) -> int | None:
        point = points[side][index]
        return None if point is None else bisect.bisect_right(paired[side], point)

    return [(i, j) for i, j in pairs if place(0, i) != place(1, j)]
