"""How the tensors of one line have risen from update to update, and where that leads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

#: Slower growth is not reported: 6 GiB in 100,000 steps.
LEAST_GROWTH = 1 << 16
#: One tensor that gets larger is taken for a larger batch, until it has done so this often.
_RISES_OF_ONE = 8
#: So many steps show whether a cache meets its keys again, unless it has over 100,000 of them.
_STEPS_TO_A_HIT = 500


class Rise(NamedTuple):
    """An update that found more than the one before."""

    step: int
    bytes: int
    count: int  # type: ignore[assignment]


def growth(rises: Sequence[Rise], step: int) -> int:
    """Return the bytes by which they grow in a step, or 0 if they have stopped by this step."""
    if len(rises) < 3:
        return 0
    # The first steps also make what is made only once, such as DDP's buckets.
    since = len(rises) // 2
    steps, size, count = (a - b for a, b in zip(rises[-1], rises[since], strict=True))
    is_recent = step - rises[-1].step < 2 * steps / (len(rises) - 1 - since) - 1
    is_sure = count > 0 or len(rises) > _RISES_OF_ONE
    # One rise long after the first two steps is a change, such as a second stage of training.
    is_sure &= len(rises) > 3 or rises[since].step > 2 or steps == 1
    return size // steps if is_recent and is_sure and size // steps >= LEAST_GROWTH else 0


def full_size(rises: Sequence[Rise]) -> float | None:
    """Return the bytes at which a cache will be full, or None if that cannot be told yet.

    A cache adds keys at a rate that is proportional to the share of them that it lacks. So two
    rates tell where the rate will be 0. One that has not slowed down has no end in sight.
    """
    first, middle, last = rises[1], rises[len(rises) // 2], rises[-1]
    if last.step < _STEPS_TO_A_HIT or first is middle:
        return None
    early, late = (
        (b.count - a.count) / (b.step - a.step) for a, b in ((first, middle), (middle, last))
    )
    if late >= early:
        return math.inf
    return (middle.bytes + last.bytes + (last.bytes - first.bytes) * late / (early - late)) / 2
