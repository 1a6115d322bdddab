"""Running a rank's copies with other values, and what is made of their verdicts."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from meshtrace.ir import Finding
from meshtrace.ir.lineage import Branch, Ranks
from meshtrace.ir.notation import format_change
from meshtrace.ir.traces import BalancedSize
from meshtrace.worker.branches.drift import Drift
from meshtrace.worker.branches.other_values import Other
from meshtrace.worker.branches.reads import Read
from meshtrace.worker.branches.replays import Order, Verdict
from meshtrace.worker.branches.turns import MAX_JUMPS, turn

#: The plain run is logged for so many more jumps, to see whether the two meet again.
_MORE_JUMPS = 100


class Trials:
    def __init__(self, order: Order, drift: Drift, say: Callable[[str], None]) -> None:
        self._order, self._drift, self._say = order, drift, say
        self._ended = time.monotonic()
        self._verdicts: dict[Read, dict[Other, Verdict]] = defaultdict(dict)

    def run(self, reads: Sequence[Read]) -> tuple[list[Finding], list[BalancedSize], list[Branch]]:
        for other in get_args(Other):
            for _, alike in itertools.groupby(reads, lambda read: read.step):
                self._try(other, [read for read in alike if other in read.others])
        findings, balanced, branches = list[Finding](), [], list[Branch]()
        for read in reads:
            verdicts, origin = self._verdicts[read], read.origin
            if (
                origin
                and origin.kind == "choice"
                and "sizes" in [v.kind for v in verdicts.values()]
            ):
                balanced.append(BalancedSize(read.source, origin.source))
            findings += itertools.islice(_findings(read, verdicts), 1)
            branches += self._branches(read)
            read.copy.close()
        return findings, balanced, branches

    def _try(self, other: Other, reads: Sequence[Read]) -> None:
        """Most numbers are only logged, which one run can show for all of them."""
        numbers = [read for read in reads if not read.origin or read.origin.kind != "choice"]
        if other != "the opposite" and len(numbers) > 1:
            verdict = self._run(other, numbers)
            if verdict.kind == "same" and not self._drift.of(verdict.ending):
                for read in (read for read in numbers if read.place in verdict.tried):
                    self._verdicts[read][other] = Verdict("same")
        for read in (read for read in reads if other not in self._verdicts[read]):
            self._verdicts[read][other] = self._run(other, [read])

    def _run(self, other: Other | None, reads: Sequence[Read], **more: Any) -> Verdict:
        first, places = reads[0], [read.place for read in reads]
        self._say(f"trying other values at {first.source}")
        order = self._order._replace(other=other, reads=places, visits=first.visits, **more)
        return first.copy.run(order, 20 + 5 * (self._ended - first.time)) or Verdict("unknown")

    def _branches(self, read: Read) -> Iterator[Branch]:
        """The first trial that changes the calls, or else the first that changes the weights."""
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

    def _followers(self, read: Read, verdict: Verdict) -> Ranks:
        """Those who were told. A copy that reads nothing else, and is told the same, shows that."""
        if not verdict.told:
            return ()
        if not any(each.letter.kind in ("broadcast", "send") for each in verdict.told.values()):
            peer = self._run(None, [read], mail=self._order.mail._replace(instead=verdict.told))
            if not (
                peer.kind == "calls" if verdict.kind == "calls" else self._drift.of(peer.ending)
            ):
                return ()
        return tuple({rank for each in verdict.told.values() for rank in each.members})


def _findings(read: Read, verdicts: dict[Other, Verdict]) -> Iterator[Finding]:
    """That no value is NaN or infinite is no guess: it is what a healthy run is."""
    if read.origin is None or read.origin.kind == "finite":
        return
    kinds = ("calls", "unknown") if read.origin.kind == "choice" else ("calls", "sizes", "unknown")
    for kind, (other, verdict) in itertools.product(kinds, verdicts.items()):
        if verdict.kind != kind or other == "NaN":
            continue
        if kind == "unknown":
            lines = [f"the value read at {read.source} is a stand-in, and may decide the schedule"]
            lines.append(
                f"  With {other} in its place, the rank did not get to the end of its step."
            )
        else:
            lines = [f"the schedule rests on a stand-in for the value read at {read.source}"]
            change = format_change(verdict.expected, verdict.actual, in_sizes=kind == "sizes")
            lines.append(f"  With {other} in its place, {change}.")
        yield Finding.of("value-dependent", "\n".join(lines), source=read.source)
