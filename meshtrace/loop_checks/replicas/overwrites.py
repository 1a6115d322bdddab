"""Weights that the script writes on one rank, and not on its replica. This loads no torch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Overwrite(NamedTuple):
    """The script's last write to a weight, or to its optimizer's state, before an update."""

    source: str | None
    #: If it has put in a copy of a weight: the step whose update made that.
    step: int | None
    #: Whether the weight surely has a new value, which no call has handed on.
    is_lasting: bool
    #: Whether its ``data`` was pointed at other values. ``source`` is then where those were made.
    is_pointed: bool = False


#: A weight's name, and which of the two was written.
Target = tuple[str, Literal["weight", "state"]]


class Overwritten(NamedTuple):
    #: The step that the writes came after, and how many calls had started by the next update.
    after: int
    calls: int
    writes: Mapping[Target, Overwrite]


@dataclass(frozen=True)
class Overwrites:
    found: Sequence[Overwritten]
    #: The step of the last update. Nothing is known of the writes after it.
    last_step: int


class LoneWrite(NamedTuple):
    target: Target
    rank: int
    after: int
    write: Overwrite
    #: What the other rank has loaded at that time, if anything.
    other: Overwrite | None


def lone_writes(reports: Mapping[int, Overwrites], ranks: tuple[int, int]) -> Iterator[LoneWrite]:
    """Yield each target's first write that only one of two ranks makes."""
    for rank, peer in (ranks, ranks[::-1]):
        theirs, told = defaultdict[object, list[Overwritten]](list), set[Target]()
        # Under ``Join``, ranks make the same calls, but not the same number of steps.
        for each in reports[peer].found:
            theirs["step", each.after].append(each)
            theirs["calls", each.calls].append(each)
        for after, calls, writes in reports[rank].found:
            near = (*theirs["step", after], *theirs["calls", calls])
            for target, write in writes.items() if after < reports[peer].last_step else ():
                if write.is_lasting and target not in told:
                    others = [each.writes[target] for each in near if target in each.writes]
                    if all(_is_of_another_step(write, each) for each in others):
                        told.add(target)
                        yield LoneWrite(target, rank, after, write, next(iter(others), None))


def _is_of_another_step(ours: Overwrite, theirs: Overwrite) -> bool:
    return None not in (ours.step, theirs.step) and ours.step != theirs.step
