"""Stand-ins that improve, for a job that stops early because a constant one never does."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from meshtrace.capture.events import Updated
from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.branches.other_values import TensorValue, Value
from meshtrace.loop_checks.branches.outcomes import Trend
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.snapshots import Resumed, when_stuck
from meshtrace.machine.network.mailbox import Mail

Trends = Mapping[Hashable, Trend]
#: A series starts far from the stand-in of 1, and moves by more than a usual ``min_delta``.
_FALLING_FROM, _FALLING_BY, _RISING_FROM, _RISING_BY = 0.5, 0.97, 4.0, 0.03
#: So many elements of a tensor get speeds of their own, as a sum and a count need.
_OWN_SPEEDS = 4


class Trending:
    def __init__(self, trends: Trends) -> None:
        self._trends = trends
        self._steps: dict[Hashable, set[int]] = {place: set() for place in trends}

    def moved(self, place: Hashable, values: torch.Tensor, step: int) -> torch.Tensor:
        """Return the values, moved on by one for each earlier step that has read them."""
        if (trend := self._trends.get(place)) is None:
            return values
        self._steps[place].add(step)
        moves = len(self._steps[place]) - 1
        if trend.way in ("true", "false"):
            return torch.full_like(values, trend.way == "true")
        if not values.is_floating_point():
            return values + 1 + moves
        falling, rising = _FALLING_FROM * _FALLING_BY**moves, _RISING_FROM + _RISING_BY * moves
        factor = falling if trend.way == "falling" else rising
        own = [factor ** (trend.speed / (1 + n)) for n in range(_OWN_SPEEDS)]
        # A 16-bit float could not hold the series.
        dtype = torch.promote_types(values.dtype, torch.float32)
        factors = torch.tensor(own, dtype=dtype, device=values.device)
        factors = factors.repeat(values.numel() // _OWN_SPEEDS + 1)[: values.numel()]
        return values.where(values != 0, 1) * factors.view(values.shape)


class TrendOrder(NamedTuple):
    trends: Trends
    #: How many updates the rank has made.
    updates: int
    mail: Mail


class TrendTrial:
    """A trial that only tells whether the script makes more updates than the rank did."""

    def __init__(self, resumed: Resumed, steps: Steps) -> None:
        self._order: TrendOrder = resumed.order
        self._reply, self._steps = resumed.reply, steps
        self._trending = Trending(self._order.trends)
        steps.stream.listen(Updated, self._see_update)
        when_stuck(self.give_up)

    def _see_update(self, event: Updated) -> None:
        if event.step > self._order.updates:
            self._reply(True)

    def read(self, place: Hashable, value: Value, reader: FrameType, *, is_new: bool) -> Any:
        return self._trending.moved(place, value.actual, self._steps.done)

    def give_up(self) -> NoReturn:
        self._reply(False)


def trends_to_go_on(
    reads: Sequence[Read], updates: int, mail: Mail, say: Callable[[str], None]
) -> dict[Read, Trend]:
    """Return the reads that have ended a script, each with a trend that lets it go on."""
    ended, mail = time.monotonic(), mail._replace(is_echoed=True)

    def is_enough(trends: Mapping[Read, Trend]) -> bool:
        first, by_place = next(iter(trends)), {read.place: each for read, each in trends.items()}
        say(f"trying values that improve at {first.source}")
        return bool(first.run(TrendOrder(by_place, updates, mail), ended))

    last = [read for read in reads if read.origin and read.latest.updates >= updates - 1]
    for trends in filter(None, _candidates(last)):
        if is_enough(trends):
            alone = ({read: Trend(each.way)} for read, each in trends.items())
            return next(filter(is_enough, alone if len(trends) > 1 else ()), trends)
    return {}


def _candidates(reads: Sequence[Read]) -> Iterator[dict[Read, Trend]]:
    """Integers and truth values inside a training step mostly route tokens or guard the update."""
    floats = [r for r in reads if isinstance(r.value, TensorValue) and r.value.is_float]
    yield {read: Trend("falling", 1 / (1 + n)) for n, read in enumerate(floats)}
    yield {read: Trend("rising", 1 / (1 + n)) for n, read in enumerate(floats)}
    others = [read for read in reads if read not in floats and not read.latest.is_training]
    counts = (r for r in others if isinstance(r.value, TensorValue) and r.value.is_count)
    yield dict.fromkeys(counts, Trend("rising"))
    for read in others:
        if read.latest.truth is not None and read.origin and read.origin.kind != "finite":
            yield {read: Trend("false" if read.latest.truth else "true")}
