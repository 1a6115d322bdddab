"""The evaluations and saves that a rank meets, each at its step or in the script's ending."""

from collections.abc import Iterator, Sequence

from meshtrace.capture.steps import Steps
from meshtrace.ir.traces import Milestone


class Milestones:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._saves: dict[int | None, None] = {}
        #: The forwards without gradients after each step, as they were when the ending began.
        self._before_ending: Sequence[int] | None = None

    def see_save(self) -> None:
        if step := self._steps.done:
            self._saves[step if self._before_ending is None else None] = None

    def see_ending(self) -> None:
        """Note that a loop now goes another way than it would in the real job."""
        if self._before_ending is None:
            self._before_ending = self._steps.untrained_forwards()

    def met(self) -> Iterator[Milestone]:
        """Yield the first and the last of each kind, and an evaluation at the start."""
        evaluations, saves = self._evaluations(), list(self._saves)
        for step in (*evaluations[: 1 + (0 in evaluations)], *evaluations[-1:]):
            yield Milestone("evaluation", step)
        for step in (*saves[:1], *saves[-1:]):
            yield Milestone("save", step)

    def _evaluations(self) -> list[int | None]:
        """Return after which steps more forwards without gradients ran than after most."""
        counts = self._steps.untrained_forwards()
        usual, before = sorted(counts)[(len(counts) - 1) // 2], self._before_ending or counts
        found: list[int | None] = [step for step, count in enumerate(before) if count > usual]
        last = len(before) - 1
        ending = (counts[last] - before[last], *counts[last + 1 :])
        return [*found, None] if max(ending) > usual else found
