"""A place where a rank reads a value that could be another, with a snapshot of the rank there."""

import inspect
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.branches.other_values import Value
from meshtrace.loop_checks.branches.snapshots import Snapshot, Trial
from meshtrace.machine.tensors.origins import Origin


class Visit(NamedTuple):
    updates: int
    is_training: bool
    truth: bool | None
    #: How many updates lie between this reading and the one before.
    period: int


_NEVER = Visit(0, is_training=False, truth=None, period=1)


@dataclass(eq=False)
class Read:
    place: Hashable
    source: str | None
    #: None for what is real: a batch's data, a time or a random number.
    origin: Origin | None
    value: Value
    #: The value's node in the rank's lineage.
    node: int
    snapshot: Snapshot
    step: int
    ops: int
    #: Held only for real data, to tell whether later steps read it in the same call.
    frame: FrameType | None
    time: float = field(default_factory=time.monotonic)
    #: How many calls the rank had started each time that it came to this line, since the snapshot.
    #: They are kept by the line's callers, since a logger's clock has many.
    visits: dict[Hashable, list[int]] = field(default_factory=dict)
    latest: Visit = _NEVER
    #: Whether the line is in a function that gives each step its batch, and not in the loop.
    only_fetches: bool = False
    #: Whether the line adds the value to those before it.
    is_summed: bool = False

    def trial(self, order: object, ended: float) -> Trial:
        """Return a trial that gets several times as long as the rank took until it ended."""
        return Trial(self.snapshot, order, 20 + 5 * (ended - self.time))

    def visit(
        self, path: Hashable, calls: int, reader: FrameType, steps: Steps, value: Value
    ) -> None:
        self.visits.setdefault(path, []).append(calls)
        period = steps.done - self.latest.updates or self.latest.period
        self.latest, step = Visit(steps.done, steps.is_training, value.truth, period), steps.current
        if self.frame is not None:
            is_generator = bool(reader.f_code.co_flags & inspect.CO_GENERATOR)
            self.only_fetches |= is_generator or (step > self.step and reader is not self.frame)
