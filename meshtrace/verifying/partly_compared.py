"""``partly-compared``: what ``verify`` has left out of a comparison that found nothing wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import plural
from meshtrace.verifying.quantities import Difference, Gap

_MAX_NAMES = 4
_REMEDIES = {
    "scratch": "Ranks may rightly differ in a plain tensor. If they must not, return it, register "
    "it as a buffer or make it a DTensor.",
    "no namesake": "Give it the same name in the reference, or return it.",
    "pieces": "A piece that is cut by hand is found by its first values, which must be the "
    "reference's and not all alike. A DTensor tells its place.",
    "own buffer": "Start it alike on both sides, or make it a DTensor.",
    "freed": "Leave it its memory at the start and the end of the step.",
}


def _left_out(gap: Gap) -> str:
    match gap.why, gap.detail:
        case "scratch", (rank, Difference() as each):
            where = "" if each.index is None else f"at {list(each.index)} "
            return (
                f"the step writes to {gap.name}, which may be wrong: on rank {rank} {where}it is "
                f"{each.got}; the reference has {each.expected}"
            )
        case "pieces", (count, total):
            return (
                f"the gradient of {gap.name} was not compared: {count:,} of its {total:,} values "
                "could not be placed in the ranks' pieces"
            )
        case "own buffer", _:
            return f"the buffer {gap.name} was not compared: it starts like none of the reference's"
        case "freed", _:
            return f"{gap.name} was not compared: its memory has been freed"
    return f"{gap.name} was not compared: the step writes to it, and the reference has no such name"


@dataclass(frozen=True, slots=True)
class PartlyCompared(Problem):
    #: They all have the same cause.
    gaps: Sequence[Gap]
    source: str | None

    code = "partly-compared"

    def finding(self) -> Finding:
        first, *others = self.gaps
        lines = [_left_out(first)]
        if others:
            names = ", ".join(each.name for each in others[:_MAX_NAMES])
            more = ", ..." if len(others) > _MAX_NAMES else "."
            lines.append(f"So it is with {plural(len(others), 'more tensor')}: {names}{more}")
        lines.append(_REMEDIES[first.why])
        return Finding.of(self.code, "\n  ".join(lines), source=self.source)


def partly_compared(gaps: Sequence[Gap], source: str | None) -> Iterator[PartlyCompared]:
    """Yield one problem for each cause, which names each tensor once."""
    for why in dict.fromkeys(gap.why for gap in gaps):
        by_name: dict[str, Gap] = {}
        for gap in gaps:
            if gap.why == why:
                by_name.setdefault(gap.name, gap)
        yield PartlyCompared(tuple(by_name.values()), source)
