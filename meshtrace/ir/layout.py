"""Which rank sits where in a mesh."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

from meshtrace.ir.collective import Collective

#: The one axis of a job that makes no mesh.
WORLD_AXIS = "world"


class Layout:
    """Row-major, unless ``order`` lists the rank at each place."""

    def __init__(self, mesh: Mapping[str, int], order: Sequence[int] | None = None) -> None:
        self.mesh = dict(mesh)
        sizes = list(mesh.values())
        self.strides = {axis: math.prod(sizes[index + 1 :]) for index, axis in enumerate(mesh)}
        self._order = order
        self._places = order and {rank: place for place, rank in enumerate(order)}
        self._slices: dict[tuple[Hashable, int], tuple[int, ...]] = {}

    def knows(self, call: Collective) -> bool:
        """Return whether ``members`` can tell a call's group."""
        return call.layout is not None or set(call.axes) <= self.mesh.keys()

    def members(self, call: Collective, rank: int) -> tuple[int, ...]:
        """Return the ranks of the group over which ``rank`` makes a call."""
        if call.layout is None:
            return call.ranks or self.slice(call.axes, rank)
        size, stride = call.layout
        first = rank - rank // stride % size * stride
        if (call.layout, first) not in self._slices:
            self._slices[call.layout, first] = tuple(range(first, first + size * stride, stride))
        return self._slices[call.layout, first]

    def axes_between(self, rank: int, other: int) -> tuple[str, ...]:
        """Return the axes along which two ranks differ.

        >>> Layout({"dp": 2, "tp": 3}).axes_between(1, 4)
        ('dp',)
        """
        a, b = (self._places[each] if self._places else each for each in (rank, other))
        steps = self.strides.items()
        return tuple(axis for axis, n in steps if (a // n - b // n) % self.mesh[axis])

    def slice(self, axes: tuple[str, ...], rank: int) -> tuple[int, ...]:
        """Return the ranks that differ from ``rank`` along ``axes`` alone, in group order.

        >>> Layout({"dp": 2, "tp": 3}).slice(("dp",), 4)
        (1, 4)
        """
        place = self._places[rank] if self._places else rank
        for axis in axes:
            place -= place // self.strides[axis] % self.mesh[axis] * self.strides[axis]
        if (axes, place) not in self._slices:
            steps = (range(0, self.mesh[a] * self.strides[a], self.strides[a]) for a in axes)
            places = (place + sum(offsets) for offsets in itertools.product(*steps))
            ranks = (self._order[each] for each in places) if self._order else places
            self._slices[axes, place] = tuple(sorted(ranks))
        return self._slices[axes, place]
