"""Choosing the trials to run from a rank's snapshots, and reading their results."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from meshtrace.ir.lineage import Ranks
from meshtrace.ir.traces import BalancedSize
from meshtrace.loop_checks.branches.drift import Drift
from meshtrace.loop_checks.branches.other_values import Other
from meshtrace.loop_checks.branches.outcomes import Branch, Guess
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import TrialOrder, TrialResult
from meshtrace.loop_checks.branches.turns import MAX_JUMPS, turn

#: The plain run is logged for so many more jumps, to see whether the two meet again.
_MORE_JUMPS = 100


class Trials:
    def __init__(self, order: TrialOrder, drift: Drift, say: Callable[[str], None]) -> None:
        self._order, self._drift, self._say = order, drift, say
        self._ended = time.monotonic()
        self._verdicts: dict[Read, dict[Other, TrialResult]] = defaultdict(dict)

    def run(self, reads: Sequence[Read]) -> tuple[list[Guess], list[BalancedSize], list[Branch]]:
        for other in get_args(Other):
            for _, alike in itertools.groupby(reads, lambda read: read.step):
                self._try(other, [read for read in alike if other in read.others])
        guesses, balanced, branches = list[Guess](), [], list[Branch]()
        for read in reads:
            verdicts, origin = self._verdicts[read], read.origin
            if (
                origin
                and origin.kind == "choice"
                and "sizes" in [v.kind for v in verdicts.values()]
            ):
                balanced.append(BalancedSize(read.source, origin.source))
            guesses += itertools.islice(_guesses(read, verdicts), 1)
            branches += self._branches(read)
            read.snapshot.close()
        return guesses, balanced, branches

    def _try(self, other: Other, reads: Sequence[Read]) -> None:
        """Try one other value at these reads.

        Most numbers are only logged, which one run can show for all.
        """
        numbers = [read for read in reads if not read.origin or read.origin.kind != "choice"]
        if other != "the opposite" and len(numbers) > 1:
            verdict = self._run(other, numbers)
            if verdict.kind == "same" and not self._drift.of(verdict.ending):
                for read in (read for read in numbers if read.place in verdict.tried):
                    self._verdicts[read][other] = TrialResult("same")
        for read in (read for read in reads if other not in self._verdicts[read]):
            self._verdicts[read][other] = self._run(other, [read])

    def _run(self, other: Other | None, reads: Sequence[Read], **more: Any) -> TrialResult:
        first, places = reads[0], [read.place for read in reads]
        self._say(f"trying other values at {first.source}")
        order = self._order._replace(other=other, reads=places, visits=first.visits, **more)
        return first.snapshot.run(order, 20 + 5 * (self._ended - first.time)) or TrialResult(
            "unknown"
        )

    def _branches(self, read: Read) -> Iterator[Branch]:
        """Yield the first trial that changes the calls, or else one that changes the weights."""
        verdicts = self._verdicts[read].items()
        parting = (
            (other, each, dict[int, list[str]]())
            for other, each in verdicts
            if each.kind == "calls"
        )
        drifting = ((other, each, self._drift.of(each.ending)) for other, each in verdicts)
        found = next(itertools.chain(parting, (each for each in drifting if each[2])), None)
        if found is not None:
            other, verdict, drifts = found
            yield Branch(
                place=read.place,
                source=read.source,
                other=other,
                turns_at=self._turn(read, other),
                expected=None if drifts else verdict.expected,
                actual=None if drifts else verdict.actual,
                drifts=drifts,
                followers=self._followers(read, verdict),
            )
        elif unknown := [other for other, each in verdicts if each.kind == "unknown"]:
            yield Branch(place=read.place, source=read.source, other=unknown[0], is_unfinished=True)

    def _turn(self, read: Read, other: Other) -> str | None:
        taken = self._run(other, [read], jumps=MAX_JUMPS).jumps
        return turn(self._run(None, [read], jumps=len(taken) + _MORE_JUMPS).jumps, taken)

    def _followers(self, read: Read, verdict: TrialResult) -> Ranks:
        """Return the ranks that would get the other value through a call, and would then branch the
        same way.
        """
        if not verdict.told:
            return ()
        if not any(each.payload.kind in ("broadcast", "send") for each in verdict.told.values()):
            peer = self._run(None, [read], mail=self._order.mail._replace(instead=verdict.told))
            if not (
                peer.kind == "calls" if verdict.kind == "calls" else self._drift.of(peer.ending)
            ):
                return ()
        return tuple({rank for each in verdict.told.values() for rank in each.members})


def _guesses(read: Read, verdicts: dict[Other, TrialResult]) -> Iterator[Guess]:
    """Yield what other values change, worst first. That a value is finite counts as no guess."""
    if read.origin is None or read.origin.kind == "finite":
        return
    kinds = ("calls", "unknown") if read.origin.kind == "choice" else ("calls", "sizes", "unknown")
    for kind, (other, verdict) in itertools.product(kinds, verdicts.items()):
        if verdict.kind == kind and verdict.kind != "same" and other != "NaN":
            yield Guess(
                place=read.place,
                source=read.source,
                other=other,
                changes=verdict.kind,
                expected=verdict.expected,
                actual=verdict.actual,
            )
