"""Notices when a job begins to hold more memory, as with an optimizer's new state.

A replayed step has no activations, so one must then run in full to show the new peak.
"""

#: A smaller gain hardly changes the peak. A job that jumps more often than this has a leak.
_LEAST_BYTES, _MAX_JUMPS = 16 << 20, 8


class Jumps:
    def __init__(self) -> None:
        self._highest: int | None = None
        self._gain, self._credit = 0, _MAX_JUMPS

    def is_one(self, level: int) -> bool:
        """It is given the live bytes after each update. A steady leak is no jump."""
        gain = max(level - self._highest, 0) if self._highest else 0
        is_one = self._credit > 0 and gain > 2 * self._gain + _LEAST_BYTES
        self._highest, self._gain = max(level, self._highest or 0), gain
        self._credit -= is_one
        return is_one
