"""Which piles of tensors are reported as memory that grows, and the words for that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.ir import Finding
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Uncounted
from meshtrace.ir.finding import Problem
from meshtrace.loop_checks.ahead.timers import Timer
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.results import Run

#: A pile that the script will stop is reported only if it may take this share of the GPU first.
_TOO_LARGE = 0.25
#: If the time of that is not known, it is taken to come after so many steps.
_STOPPED_AFTER = 10_000


class Pile(NamedTuple):
    #: The line that makes the tensors.
    source: str | None
    bytes_a_step: int
    #: The variable that holds them, and the bytes at which it stops growing, if that is known.
    holder: str | None = None
    limit: int | None = None
    #: A line that will stop the growth at some time.
    stopped_at: str | None = None
    #: Whether only code that was not read knows of the holder, and so might cap it.
    is_hidden: bool = False
    #: For a cache: the bytes at which it is likely to be full, which may be infinite.
    likely: float | None = None
    #: Whether it is one tensor that is made anew, as by ``cat``, and so is briefly there twice.
    is_copied: bool = False


class Lag(NamedTuple):
    """From this step on, the script lacks something that the skipped steps would have done."""

    step: int
    why: Uncounted


class Stretch(NamedTuple):
    """A stage of training. Its sizes are in units of what the piles gain in a followed step."""

    #: The step before its first, and its last, which is infinite if that is not known.
    before: float
    last: float
    #: The piles' size at its start, and what they gain in each of its steps.
    start: float = 0
    pace: float = 1
    timers: Sequence[Timer] = ()
    #: If ``last`` is not known: the step after which the job may well end.
    at_least: float = math.inf

    def timed(self, step_seconds: float) -> "Stretch":
        ends = (self.before + each.steps(step_seconds) for each in self.timers)
        return self._replace(last=min((self.last, *ends)))

    @property
    def end(self) -> float:
        return self.start + (self.last - self.before) * self.pace if self.pace else self.start


@dataclass(frozen=True)
class Piles:
    piles: Sequence[Pile]
    gpu_bytes: int
    #: The job's stages, as far as its loops tell.
    by_the_loops: Sequence[Stretch]
    #: A variable whose autograd graph grows. It holds the piles that nothing else does.
    graph: str | None

    def by_cause(self) -> Sequence[Pile]:
        """Return the piles, with those that a graph holds as one, under the largest one's line."""
        kept = [each for each in self.piles if self.graph and not each.holder]
        whole = [each._replace(bytes_a_step=sum(e.bytes_a_step for e in kept)) for each in kept[:1]]
        return [*whole, *(each for each in self.piles if each not in kept)]

    def stretches(self, followed: Followed | None) -> Sequence[Stretch]:
        if followed and followed.is_whole:
            return [Stretch(0, followed.updates)]
        return self.by_the_loops


@dataclass(frozen=True, slots=True)
class MemoryGrows(Problem):
    pile: Pile
    ranks: tuple[int, ...]
    graph: str | None

    code = "memory-grows"

    def finding(self) -> Finding:
        source, size, holder, limit, stopped_at, *_ = self.pile
        where = f" in {holder}" if holder else ""
        cause = (
            f"The tensors that {source} makes pile up{where}. Keep numbers in their place, "
            "with item(), or move them to the host."
        )
        if self.graph:
            cause = (
                f"{self.graph} keeps the autograd graph of each step, and so the tensors that "
                f"{source} makes. Call detach() or item() on what you add to it."
            )
        message = f"{format_bytes(size)} more stays on the GPU with each step\n  {cause}"
        if limit:
            message += f"\n  They stop growing only at about {format_bytes(limit)}."
        elif stopped_at:
            message += f"\n  The code at {stopped_at} may limit that, but has not done so yet."
        return Finding.of(self.code, message, ranks=self.ranks, source=source)


def check_growth(run: Run) -> Iterator[MemoryGrows]:
    by_line: dict[str | None, dict[int, Pile]] = {}
    followed, reports = run.reports(Followed), run.reports(Piles)
    for rank, own in reports.items():
        is_whole = rank in followed and followed[rank].is_whole
        longest = max(each.end for each in own.stretches(followed.get(rank)))
        for pile in own.by_cause():
            limit: float | None = pile.limit
            if not limit and pile.stopped_at and not is_whole:
                limit = pile.likely or pile.bytes_a_step * _STOPPED_AFTER
            by_the_end = pile.bytes_a_step * longest
            if not limit or min(limit, by_the_end) > _TOO_LARGE * own.gpu_bytes:
                by_line.setdefault(pile.source, {})[rank] = pile
    for ranks in by_line.values():
        rank = max(ranks, key=lambda each: ranks[each].bytes_a_step)
        graph = None if ranks[rank].holder else reports[rank].graph
        yield MemoryGrows(ranks[rank], tuple(ranks), graph)
