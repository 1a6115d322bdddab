"""The ways to split a world over the axes of a mesh."""

import itertools
import math
from collections.abc import Iterator, Mapping

from meshtrace.errors import UsageError

MAX_SPLITS = 128


def splits_of(mesh: Mapping[str, int]) -> list[dict[str, int]]:
    """
    >>> [tuple(each.values()) for each in splits_of({"dp": 2, "tp": 2})]
    [(4, 1), (2, 2), (1, 4)]
    """
    world = math.prod(mesh.values())
    found = list(itertools.islice(_products(world, len(mesh)), MAX_SPLITS + 1))
    if len(found) > MAX_SPLITS:
        raise UsageError(
            f"{world:,} ranks can be split over {', '.join(mesh)} in more than {MAX_SPLITS} ways, "
            "which is the limit of --sweep. Sweep a program with fewer axes."
        )
    return [dict(zip(mesh, sizes, strict=True)) for sizes in found]


def _products(world: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes <= 1:
        yield (world,) * axes
        return
    for size in (size for size in range(world, 0, -1) if world % size == 0):
        yield from ((size, *rest) for rest in _products(world // size, axes - 1))
