"""Stand-ins that improve, for a job that stops early because a constant one never does."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from meshtrace.capture.events import Updated
from meshtrace.capture.steps import Steps
from meshtrace.loop_checks.branches.other_values import TensorValue, Value
from meshtrace.loop_checks.branches.outcomes import Trend
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.snapshots import Resumed, run_trials, when_stuck
from meshtrace.machine.network.mailbox import Mail
from meshtrace.machine.tensors.origins import Origin

#: A series starts far from the stand-in of 1, and moves by more than a usual ``min_delta``.
_FALLING_FROM, _FALLING_BY, _RISING_FROM, _RISING_BY = 0.5, 0.97, 4.0, 0.03
_SPEEDS = 4


class Trending:
    def __init__(self, trend: Trend | None) -> None:
        self.trend = trend
        #: The step in which each count was last raised.
        self._raised: dict[Hashable, int] = {}

    def moved(self, place: Hashable, values: torch.Tensor, offset: int, step: int) -> torch.Tensor:
        """Return made-up values, which lie at ``offset`` in a storage, as they are after a step."""
        trend = self.trend
        if trend is None:
            return values
        if not (values.is_floating_point() if trend.places is None else place in trend.places):
            return values
        if trend.way in ("true", "false"):
            return torch.full_like(values, trend.way == "true")
        moves = step / trend.period
        if not values.is_floating_point():
            # Only one batch gets more hits, so that an accuracy stays below 1 for long.
            is_first, self._raised[place] = self._raised.get(place) != step, step
            return values + (1 + int(moves)) * is_first
        falling = _factors(_FALLING_FROM * _FALLING_BY**moves, values, offset)
        if trend.way == "falling":
            return values * falling
        rising = _factors(_RISING_FROM + _RISING_BY * moves, values, offset)
        is_a_share = (values >= 0) & (values < 1)
        return torch.where(is_a_share, 1 - (1 - values) * falling, values * rising)


def _factors(factor: float, like: torch.Tensor, offset: int) -> torch.Tensor:
    """Neighbours move at different speeds, or a sum and its count would keep their quotient."""
    dtype = torch.promote_types(like.dtype, torch.float32)  # 16 bits could not hold the series.
    places = torch.arange(offset, offset + like.numel(), device=like.device).view(like.shape)
    return (factor ** (1 / (1 + places % _SPEEDS))).to(dtype)


class TrendOrder(NamedTuple):
    trend: Trend
    #: How many updates the rank has made.
    updates: int
    mail: Mail


class TrendTrial:
    """A trial that only tells whether the script makes more updates than the rank did."""

    def __init__(self, resumed: Resumed, steps: Steps) -> None:
        self._order: TrendOrder = resumed.order
        self._reply = resumed.reply
        steps.stream.listen(Updated, self._see_update)
        when_stuck(self.give_up)

    def _see_update(self, event: Updated) -> None:
        if event.step > self._order.updates:
            self._reply(True)

    def read(self, place: Hashable, value: Value, reader: FrameType, *, is_new: bool) -> Any:
        return value.actual

    def give_up(self) -> NoReturn:
        self._reply(False)


def trend_to_go_on(
    reads: Sequence[Read], updates: int, mail: Mail, say: Callable[[str], None]
) -> tuple[Trend | None, list[Read]]:
    """Return a trend with which a script that has ended goes on, and the reads that decide that."""
    ended, mail = time.monotonic(), mail._replace(is_echoed=True)

    def is_enough(trend: Trend, first: Read) -> bool:
        say(f"trying values that improve at {first.source}")
        return any(run_trials([first.trial(TrendOrder(trend, updates, mail), ended)]))

    last = [read for read in reads if may_move(read.origin) and read.latest.updates >= updates - 1]
    for trend, own in _candidates(last):
        if is_enough(trend, own[0]):
            alone = (r for r in own if is_enough(trend._replace(places=frozenset([r.place])), r))
            deciding = list(itertools.islice(alone if own[1:] else (), 1)) or own
            return trend._replace(period=deciding[0].latest.period), deciding
    return None, []


def may_move(origin: Origin | None) -> bool:
    """A test for NaN, or a sum of true values to which untraced ranks add, tells of no progress."""
    return origin is not None and origin.kind in ("value", "choice")


def _candidates(reads: Sequence[Read]) -> Iterator[tuple[Trend, list[Read]]]:
    """Integers and truth values inside a training step mostly route tokens or guard the update."""
    period = max((read.latest.period for read in reads), default=1)
    if floats := [r for r in reads if isinstance(r.value, TensorValue) and r.value.is_float]:
        yield Trend("falling", period), floats
        yield Trend("rising", period), floats
    others = [read for read in reads if not read.latest.is_training]
    if counts := [r for r in others if isinstance(r.value, TensorValue) and r.value.is_count]:
        yield Trend("rising", period, frozenset(read.place for read in counts)), counts
    for read in (read for read in others if read.latest.truth is not None):
        places = frozenset([read.place])
        yield Trend("false" if read.latest.truth else "true", period, places), [read]
