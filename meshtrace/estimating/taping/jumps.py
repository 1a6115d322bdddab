"""Notices when a job begins to hold more memory, as with an optimizer's new state.

A replayed step has no activations, so one must then run in full to show the new peak.
"""

import statistics
from collections import deque

#: A smaller gain hardly changes the peak.
_LEAST_BYTES = 8 << 20
#: A leak that comes in bursts must not make every step run in full.
_MAX_JUMPS = 64


class Jumps:
    def __init__(self) -> None:
        self._highest: int | None = None
        self._gains, self._credit = deque([0] * 5, maxlen=5), _MAX_JUMPS

    def is_one(self, level: int) -> bool:
        """It is given the live bytes after each update. A steady leak is soon no jump."""
        gain = max(level - self._highest, 0) if self._highest else 0
        is_one = self._credit > 0 and gain > 2 * statistics.median(self._gains) + _LEAST_BYTES
        self._highest = max(level, self._highest or 0)
        self._gains.append(gain)
        self._credit -= is_one
        return is_one
