"""What a rank has found by trying other values. This loads no torch."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshtrace.ir import Collective
from meshtrace.ir.lineage import Lineage, Ranks
from meshtrace.ir.traces import BalancedSize

MAX_READS = 48
#: So many times of reading at one place are compared between ranks.
MAX_VISITS = 8


@dataclass(frozen=True, kw_only=True)
class Branch:
    """A read of a value which, were it another, would change the rank's calls or its weights."""

    place: Hashable
    source: str | None
    #: The other value, in words, and the line that then goes the other way.
    supposing: str
    turns_at: str | None = None
    #: What to do about it, if reducing the value would not help.
    remedy: str | None = None
    #: The call that the rank made, and the one that it would make in its place.
    expected: Collective | None = None
    actual: Collective | None = None
    #: For each of some peers: the weights that would then differ from that peer's.
    drifts: Mapping[int, Sequence[str]] = field(default_factory=dict)
    #: Whether that would come from another learning rate.
    is_of_a_rate: bool = False
    #: The ranks that would be told of the other value, and would go the same way.
    followers: Ranks = ()
    #: Whether the rank could not be followed far enough to tell any of this.
    is_unfinished: bool = False


@dataclass(frozen=True, kw_only=True)
class Guess:
    """A read of a stand-in, for which another value changes the schedule."""

    place: Hashable
    source: str | None
    supposing: str
    changes: Literal["calls", "sizes", "unknown"]
    #: The call that the rank made, and the one that it would make in its place.
    expected: Collective | None
    actual: Collective | None


@dataclass(frozen=True, kw_only=True)
class TriedReads:
    #: For each place, the node in the rank's Lineage of each value that was read there.
    values: Mapping[Hashable, Sequence[int]]
    branches: Sequence[Branch]
    guesses: Sequence[Guess] = ()
    #: Sizes that rest on an even choice, as of experts, and that real data would change.
    balanced: Sequence[BalancedSize] = ()
    first_left_out: str | None = None


class Trend(NamedTuple):
    """How a stand-in moves from step to step, so that a job takes it for progress."""

    way: Literal["falling", "rising", "true", "false"]
    #: It moves on once in so many steps. All ranks go by the step, and so agree on the value.
    period: int
    #: The reads that get it. None means every float: ranks may read one value at different lines.
    places: frozenset[Hashable] | None = None


@dataclass(frozen=True, kw_only=True)
class LaterReads:
    """What a rank has found after the traced steps."""

    reads: TriedReads
    lineage: Lineage
    #: If the script has stopped early: the trend with which it goes on, and the line that decides.
    trend: Trend | None
    stops_at: str | None


def common_trend(reports: Iterable[LaterReads]) -> Trend | None:
    """Return the first rank's trend, at the places of all ranks that have found one like it."""
    trends = [each.trend for each in reports if each.trend]
    if not trends or trends[0].places is None:
        return next(iter(trends), None)
    alike = (each.places or () for each in trends if each.way == trends[0].way)
    return trends[0]._replace(places=frozenset().union(*alike))
