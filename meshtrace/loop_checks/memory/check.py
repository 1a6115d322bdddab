"""The words for memory that grows, and the step at which it runs out."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.ir import Finding, Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.finding import Problem
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.results import Run


class Pile(NamedTuple):
    #: The line that makes the tensors.
    source: str | None
    bytes_a_step: int
    #: The variable that holds them, and the bytes at which it drops old ones, as a deque may.
    holder: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Piles:
    piles: Sequence[Pile]


@dataclass(frozen=True, slots=True)
class MemoryGrows(Problem):
    pile: Pile
    ranks: tuple[int, ...]

    code = "memory-grows"

    def finding(self) -> Finding:
        source, size, holder, _ = self.pile
        where = f" in {holder}" if holder else ""
        message = (
            f"{format_bytes(size)} more stays on the GPU with each step\n"
            f"  The tensors that {source} makes pile up{where}. Keep numbers in their place, "
            "with item(), or move them to the host."
        )
        return Finding.of(self.code, message, ranks=self.ranks, source=source)


@dataclass(frozen=True, slots=True)
class RunsOut(Problem):
    step: int
    piles: Sequence[Pile]
    rank: int
    hardware: str

    code = "out-of-memory"

    def finding(self) -> Finding:
        size, source = sum(each.bytes_a_step for each in self.piles), self.piles[0].source
        message = (
            f"memory grows by {format_bytes(size)} a step, and runs out on {self.hardware} at "
            f"about step {self.step:,}\n  Most of it is made at {source}."
        )
        return Finding.of(self.code, message, ranks=[self.rank], source=source)


def check_growth(piles: Mapping[int, Piles]) -> Iterator[MemoryGrows]:
    by_line: dict[str | None, dict[int, Pile]] = {}
    for rank, own in piles.items():
        for pile in (each for each in own.piles if each.limit is None):
            by_line.setdefault(pile.source, {})[rank] = pile
    for ranks in by_line.values():
        yield MemoryGrows(max(ranks.values(), key=lambda each: each.bytes_a_step), tuple(ranks))


def check_running_out(trace: Trace, run: Run) -> Iterator[RunsOut]:
    """Yield the first rank that runs out, unless the job is known to end before that."""
    if (estimate := trace.estimate) is None:
        return
    found, followed = [], run.reports(Followed)
    reserved = {rank: kind.needed_bytes for kind in estimate.ranks for rank in kind.ranks}
    for rank, own in run.reports(Piles).items():
        room = estimate.capacity_bytes - reserved.get(rank, estimate.reserved_bytes)
        if room < 0 or (steps := _steps_to_fill(room, own.piles)) is None:
            continue
        step = run.results[rank].steps + steps
        last = followed[rank].last_step if rank in followed else None
        if last is None or step <= last:
            found.append(RunsOut(step, own.piles, rank, estimate.hardware))
    yield from sorted(found, key=lambda each: each.step)[:1]


def _steps_to_fill(room: int, piles: Sequence[Pile]) -> int | None:
    def size(steps: int) -> int:
        return sum(min(steps * each.bytes_a_step, each.limit or room + 1) for each in piles)

    steps = bisect.bisect_right(range(room + 2), room, key=size)
    return steps if size(steps) > room else None
