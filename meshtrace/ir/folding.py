"""Fold a sequence into nested repeats.

Greedy tandem-repeat search: at each position, try as periods the distances to the next few
occurrences of the same item, and take the one that covers most. The search repeats on its own
result, so that repeats nest. It is not optimal, but it is about linear and loses nothing.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_CANDIDATES = 48  # a repeated body is found if some item occurs at most this often in it
_MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Line(Generic[T]):
    """One line of folded text, and every item that it stands for."""

    items: list[T]


@dataclass(frozen=True, slots=True)
class Repeat(Generic[T]):
    count: int
    body: list["Line[T] | Repeat[T]"]


def fold(items: Sequence[T], *keys: Callable[[T], Hashable]) -> list[Line[T] | Repeat[T]]:
    """Fold items with equal keys. Each later, looser key is used only where it saves much."""
    nodes: list[Line[T] | Repeat[T]] = [Line([item]) for item in items]
    for position, key in enumerate(keys):
        for _ in range(_MAX_DEPTH // len(keys)):
            before = len(nodes)
            nodes = _fold_once(nodes, key, min_saving=8 if position else 2, depth=2)
            if len(nodes) == before:
                break
    return nodes


def lines_of(nodes: Sequence[Line[T] | Repeat[T]]) -> Iterator[Line[T]]:
    for node in nodes:
        if isinstance(node, Repeat):
            yield from lines_of(node.body)
        else:
            yield node


def _shape(node: Line[T] | Repeat[T], key: Callable[[T], Hashable]) -> Hashable:
    if isinstance(node, Repeat):
        return (node.count, tuple(_shape(inner, key) for inner in node.body))
    return (None, key(node.items[0]))


def _fold_once(
    nodes: list[Line[T] | Repeat[T]], key: Callable[[T], Hashable], min_saving: int, depth: int
) -> list[Line[T] | Repeat[T]]:
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(_shape(node, key), len(numbers)) for node in nodes]
    following, seen = [len(tokens)] * len(tokens), dict[int, int]()
    for index in reversed(range(len(tokens))):
        following[index] = seen.get(tokens[index], len(tokens))
        seen[tokens[index]] = index

    folded: list[Line[T] | Repeat[T]] = []
    start = 0
    while start < len(nodes):
        period, count = _best_repeat(tokens, following, start)
        if period * (count - 1) < min_saving:
            folded.append(nodes[start])
            start += 1
            continue
        end = start + period * count
        body = [_join(nodes[start + offset : end : period]) for offset in range(period)]
        if depth:
            body = _fold_once(body, key, min_saving, depth - 1)
        folded.append(Repeat(count, body))
        start = end
    return folded


def _best_repeat(tokens: list[int], following: list[int], start: int) -> tuple[int, int]:
    best_period = best_count = 1
    again = start
    for _ in range(_CANDIDATES):
        again = following[again]
        period = again - start
        if again + period > len(tokens):
            break
        if best_count > 1 and period % best_period == 0 and period < best_period * best_count:
            continue
        if tokens[again - 1] != tokens[again + period - 1] or any(
            tokens[start + offset] != tokens[again + offset] for offset in range(1, period)
        ):
            continue
        body, count = tokens[start:again], 2
        while tokens[start + count * period : again + count * period] == body:
            count += 1
        if period * (count - 1) > best_period * (best_count - 1):
            best_period, best_count = period, count
    return best_period, best_count


def _join(copies: Sequence[Line[T] | Repeat[T]]) -> Line[T] | Repeat[T]:
    """Return one node that stands for all these nodes of one shape."""
    repeats = [copy for copy in copies if isinstance(copy, Repeat)]
    if not repeats:
        return Line([item for line in lines_of(copies) for item in line.items])
    bodies = zip(*(repeat.body for repeat in repeats), strict=True)
    return Repeat(repeats[0].count, [_join(column) for column in bodies])
