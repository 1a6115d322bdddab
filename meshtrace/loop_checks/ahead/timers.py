"""A time limit, in steps. This loads no torch."""

import math
from typing import NamedTuple


class Timer(NamedTuple):
    """A test of the clock that ends a stage of training."""

    seconds: float
    #: The steps from one test to the next.
    period: float

    def steps(self, step_seconds: float) -> float:
        """The time of a step is only an estimate, so three digits are kept."""
        if not (step_seconds and 0 < self.period < math.inf):
            return math.inf
        return self.period * math.ceil(float(f"{self.seconds / step_seconds:.3g}") / self.period)
