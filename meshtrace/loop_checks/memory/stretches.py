"""For which of a job's steps its piles go on growing, past the ones that were followed."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from meshtrace.loop_checks.ahead.length import Stage
from meshtrace.loop_checks.memory.check import Stretch


class _Size(NamedTuple):
    before: int
    now: int


class LaterStages:
    """What the lines that leak do in the few steps that each later stage of training takes."""

    def __init__(self) -> None:
        self._sizes: dict[int, _Size] = {}
        self._made_in = set[int]()

    def see_tensor(self, step: int) -> None:
        self._made_in.add(step)

    def see_update(self, step: int, size: int) -> None:
        before = self._sizes.get(step - 1)
        self._sizes[step] = _Size(before.now if before else size, size)

    def stretches(self, stages: Iterable[Stage], *, is_steady: bool) -> list[Stretch]:
        """Only if piles are steady, and grow in every step, can a few steps show their end."""
        first, *later = list(stages) or [Stage((), 0, math.inf)]
        found = [Stretch(first.before, first.last)]
        for stage in later:
            sizes = [self._sizes[step] for step in stage.looks]
            is_flat = any(a.now == b.now for a, b in itertools.pairwise(sizes))
            if is_steady and (is_flat or self._made_in.isdisjoint(stage.looks)):
                continue
            if sizes[0].now < sizes[0].before:
                found.append(Stretch(stage.before, stage.last))
            else:
                before, last = found.pop()
                found.append(Stretch(before + stage.before - last, stage.last))
        return found
