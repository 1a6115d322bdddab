"""How the piles go on growing in the stages of training that come after the followed steps."""

import math
from collections import Counter
from collections.abc import Iterable

from meshtrace.loop_checks.ahead.length import Stage
from meshtrace.loop_checks.memory.check import Stretch


class LaterStages:
    """What the lines that leak do in the step or two that meshtrace runs of each stage."""

    def __init__(self) -> None:
        #: The bytes that they hold at each update, and the steps in which they have made any.
        self._sizes = Counter[int]()
        self._made_in = set[int]()
        #: What they gain in a followed step. It is None if they do not grow in every step: two
        #: steps then say nothing of a stage's pace, so it is taken to leak as the first does.
        self._bytes_a_step: int | None = None

    def see_tensor(self, step: int) -> None:
        self._made_in.add(step)

    def see_update(self, step: int, size: int, bytes_a_step: int | None) -> None:
        self._sizes[step], self._bytes_a_step = size, bytes_a_step

    def stretches(self, stages: Iterable[Stage]) -> list[Stretch]:
        first, *later = list(stages) or [Stage((), math.inf)]
        found = [Stretch(0, first.last, timers=first.timers, at_least=first.at_least)]
        for (step, *others), last, timers, at_least in later:
            is_emptied = self._sizes[step] < self._sizes[step - 1]
            pace = 1.0
            if self._bytes_a_step and self._made_in.isdisjoint((step, *others)):
                pace = 0
            elif self._bytes_a_step and others and self._sizes[others[0]] >= self._sizes[step]:
                pace = (self._sizes[others[0]] - self._sizes[step]) / self._bytes_a_step
            start = 0 if is_emptied else found[-1].end
            found.append(Stretch(found[-1].last, last, start, pace, timers, at_least))
        return found
