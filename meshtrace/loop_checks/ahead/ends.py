"""The step at which the first epoch ends."""

import math
from collections.abc import Sequence

from meshtrace.loop_checks.ahead.conditions import Gauge, times_to_go
from meshtrace.loop_checks.ahead.spots import loaders_ends
from meshtrace.loop_checks.ahead.walk import Spot


class EpochEnd:
    def __init__(self) -> None:
        #: The last step of the epoch of the first looks. It is infinite if the job has epochs and
        #: does not tell their length, and None if it has none.
        self.step: float | None = None
        self._looked_at, self._earlier = 0, dict[object, Gauge]()

    def look(self, spots: Sequence[Spot], step: int) -> None:
        """Each count is taken to go on rising as it has since the look before."""
        batches = [] if self.step not in (None, math.inf) else _batches(spots)
        rounds = [times_to_go(self._earlier.get(e.place), e) if e else None for e in batches]
        if batches:
            self.step = step + max(filter(None, rounds), default=math.inf) * (
                step - self._looked_at
            )
        self._looked_at, self._earlier = step, {each.place: each for each in batches if each}


def _batches(spots: Sequence[Spot]) -> list[Gauge | None]:
    """Return what counts an epoch's batches: the inner one of two loops, or else the loaders."""
    loops = max((each.place.loops for each in spots), key=len, default=())
    return [loops[-1]] if len(loops) > 1 else loaders_ends()
