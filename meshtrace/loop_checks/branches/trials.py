"""Choosing the trials to run from a rank's snapshots, and reading their results."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, get_args

from meshtrace._torch import frames
from meshtrace.ir.lineage import Nodes, Ranks
from meshtrace.ir.traces import BalancedSize
from meshtrace.loop_checks.branches.decided import Tried, decided_before
from meshtrace.loop_checks.branches.other_values import (
    CANDIDATES,
    NOT_FINITE,
    ClockValue,
    Named,
    Other,
)
from meshtrace.loop_checks.branches.outcomes import Branch, Guess
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import TrialOrder, TrialResult
from meshtrace.loop_checks.branches.snapshots import Trial, run_trials
from meshtrace.loop_checks.branches.turns import MAX_JUMPS, turn
from meshtrace.tracing.following.decisions import Decision

#: The plain run is logged for so many more jumps, to see whether the two meet again.
_MORE_JUMPS = 100
_MAX_BETWEEN, _MAX_NESTING = 6, 2
_NAMED: tuple[Named, ...] = get_args(Named)
_SERIES: tuple[Named, ...] = ("smaller numbers", "larger numbers")
#: The trials of a round run side by side. The first shows which values are worth following.
_ROUNDS = ([each for each in _NAMED if each not in _SERIES], _SERIES)
_Attempt = tuple[Other, Sequence[Read]]


class Drifts(Protocol):
    """Tells from the end of a trial which weights would come out otherwise."""

    #: Whether a trial with the rank's own values may show a drift too, so that one must be run.
    needs_a_control: bool

    def of(self, end: Any) -> dict[int, list[str]]: ...

    def is_of_a_rate(self, end: Any) -> bool: ...


class Trials:
    def __init__(
        self,
        order: Callable[[Read], TrialOrder],
        drift: Drifts,
        nodes: Nodes,
        say: Callable[[str], None],
        at_once: int,
    ) -> None:
        """``order`` gives what all trials from one read's snapshot have in common."""
        self._at_once = at_once
        self._order, self._nodes, self._say = order, nodes, say
        self._drift = drift
        self._ended = time.monotonic()
        self._verdicts: dict[Read, dict[Other, TrialResult]] = defaultdict(dict)
        #: For a read: the further places at which its trial needed the opposite too.
        self._also: dict[Read, Sequence[Hashable]] = {}

    def run(self, reads: Sequence[Read]) -> tuple[list[Guess], list[BalancedSize], list[Branch]]:
        steps = [list(each) for _, each in itertools.groupby(reads, lambda read: read.step)]
        for others in _ROUNDS:
            self._try(
                (other, [read for read in alike if other in read.value.others])
                for alike, other in itertools.product(steps, others)
            )
        for read in reads:
            verdicts = self._verdicts[read]
            self._verdicts[read] = {each: verdicts[each] for each in _NAMED if each in verdicts}
        for read in reads:
            self._try_between(read)
            self._try_nested(read)
        guesses, balanced, branches = list[Guess](), [], list[Branch]()
        for read in reads:
            verdicts, origin = self._verdicts[read], read.origin
            has_sizes = any(each.kind == "sizes" for each in verdicts.values())
            if origin and origin.kind == "choice" and has_sizes:
                balanced.append(BalancedSize(read.source, origin.source))
            guesses += itertools.islice(_guesses(read, verdicts), 1)
            branches += self._branches(read)
            read.snapshot.close()
        return guesses, balanced, branches

    def gets_past(self, read: Read, source: str | None, *, is_a_check: bool) -> bool:
        """Return whether some other value lets a rank go on that has failed at ``source``.

        Unless the script has raised on purpose, a value that only skips that line proves nothing.
        """
        verdicts = self._verdicts[read]

        def goes_on(other: Other) -> bool:
            verdict = verdicts[other]
            is_further = verdict.actual or verdict.ending or verdict.raised_at not in (None, source)
            if verdict.expected is not None or not is_further:
                return False
            return is_a_check or any(
                source
                == frames.source_name(jump.file, jump.end if source != read.source else jump.start)
                for jump in self._run(other, [read], jumps=MAX_JUMPS).jumps
            )

        for other in (each for each in read.value.others if each not in NOT_FINITE):
            verdicts[other] = self._run(other, [read])
        if not any(map(goes_on, verdicts)):
            self._try_between(read)
        return any(map(goes_on, verdicts))

    def _try(self, attempts: Iterable[_Attempt]) -> None:
        """Try each of these other values at its reads.

        Most numbers are only logged, which one run can show for all.
        """
        singles, joint = list[tuple[Other, Read]](), list[_Attempt]()
        for other, reads in attempts:
            numbers = [read for read in reads if not read.origin or read.origin.kind != "choice"]
            singles += ((other, read) for read in reads)
            if other != "the opposite" and len(numbers) > 1:
                joint.append((other, numbers))
        for (other, reads), verdict in zip(joint, self._run_all(joint), strict=True):
            if verdict.kind == "same" and not self._drift.of(verdict.ending):
                for read in (read for read in reads if read.place in verdict.tried):
                    self._verdicts[read][other] = TrialResult("same", decisions=verdict.decisions)
        singles = [(other, read) for other, read in singles if other not in self._verdicts[read]]
        verdicts = self._run_all([(other, [read]) for other, read in singles])
        for (other, read), verdict in zip(singles, verdicts, strict=True):
            self._verdicts[read][other] = verdict

    def _try_between(self, read: Read) -> None:
        """Try values that take a test another way than all so far, as one inside a range does."""
        verdicts = self._verdicts[read]
        for _ in range(_MAX_BETWEEN):
            if any(each.kind == "calls" for each in verdicts.values()):
                return
            decisions = [each for verdict in verdicts.values() for each in verdict.decisions]
            if (other := _untried(decisions, map(read.value.place_of, verdicts))) is None:
                return
            alike = [
                each
                for each, theirs in self._verdicts.items()
                if each is read
                or (
                    (
                        each.time > read.time
                        and _share_a_trial(verdicts, theirs)
                        and other not in theirs
                    )
                    and type(each.value) is not ClockValue
                )
            ]
            self._try([(other, sorted(alike, key=lambda each: each.time))])

    def _try_nested(self, read: Read) -> None:
        """Turn round, as well, each test that only the opposite of this one leads to."""
        verdict, places = self._verdicts[read].get("the opposite"), list[Hashable]()
        for _ in range(_MAX_NESTING):
            if not (verdict and verdict.kind == "same" and verdict.new_tests):
                break
            self._also[read] = places = [*places, verdict.new_tests[0]]
            verdict = self._run("the opposite", [read])
        if places and verdict and verdict.kind == "calls":
            self._verdicts[read]["the opposite"] = verdict
        else:
            self._also.pop(read, None)

    def _run(self, other: Other | None, reads: Sequence[Read], **more: Any) -> TrialResult:
        return self._run_all([(other, reads)], **more)[0]

    def _run_all(
        self, attempts: Sequence[tuple[Other | None, Sequence[Read]]], **more: Any
    ) -> list[TrialResult]:
        if attempts:
            self._say(f"trying other values at {attempts[0][1][0].source}")
        trials = [self._trial(other, reads, **more) for other, reads in attempts]
        return [reply or TrialResult("unknown") for reply in run_trials(trials, self._at_once)]

    def _trial(self, other: Other | None, reads: Sequence[Read], **more: Any) -> Trial:
        first, places = reads[0], [read.place for read in reads]
        places += self._also.get(first, ())
        order = self._order(first)._replace(other=other, reads=places, visits=first.visits, **more)
        if not order.jumps and all(map(self._is_never_tested, reads)):
            order = order._replace(may_trace=False)
        return first.trial(order, self._ended)

    def _is_never_tested(self, read: Read) -> bool:
        """Following a value makes a trial twice as slow, and need not show this twice."""
        followed = [each for other, each in self._verdicts[read].items() if other not in NOT_FINITE]
        return bool(followed) and all(
            e.kind == "same" and not (e.decisions or e.raised_at) for e in followed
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
            plain = self._run(None, [read])
            is_in_doubt = self._drift.needs_a_control and drifts
            if plain.kind == "calls" or (is_in_doubt and self._drift.of(plain.ending)):
                return  # A fork goes another way even with the rank's own values.
            yield Branch(
                place=read.place,
                source=read.source,
                supposing=read.value.supposing(other),
                remedy=read.value.remedy(other),
                turns_at=self._turn(read, other),
                expected=None if drifts else verdict.expected,
                actual=None if drifts else verdict.actual,
                drifts=drifts,
                is_of_a_rate=bool(drifts) and self._drift.is_of_a_rate(verdict.ending),
                followers=(*self._followers(read, verdict), *self._forewarned(read, other)),
            )
        elif unknown := [other for other, each in verdicts if each.kind == "unknown"]:
            supposing = read.value.supposing(unknown[0])
            yield Branch(
                place=read.place, source=read.source, supposing=supposing, is_unfinished=True
            )

    def _turn(self, read: Read, other: Other) -> str | None:
        if not self._order(read).may_trace:
            return None
        taken = self._run(other, [read], jumps=MAX_JUMPS).jumps
        return turn(self._run(None, [read], jumps=len(taken) + _MORE_JUMPS).jumps, taken)

    def _followers(self, read: Read, verdict: TrialResult) -> Ranks:
        """Return the ranks that would get the other value through a call, and would then branch the
        same way.
        """
        if not verdict.told:
            return ()
        payloads = [each.payload for each in verdict.told.values()]
        # Only a rank that has not used a weight reads DDP's list, so no trial stands for its peers.
        is_agreed = verdict.kind != "calls" and any(each.lists_used_weights for each in payloads)
        if not (is_agreed or any(each.kind in ("broadcast", "send") for each in payloads)):
            mail = self._order(read).mail._replace(instead=verdict.told)
            peer = self._run(None, [read], mail=mail)
            if not (
                peer.kind == "calls" if verdict.kind == "calls" else self._drift.of(peer.ending)
            ):
                return ()
        return tuple({rank for each in verdict.told.values() for rank in each.members})

    def _forewarned(self, read: Read, other: Other) -> Iterator[int]:
        """Yield the ranks that an earlier test of the reduced value has sent the same way."""
        verdict = self._verdicts[read][other]
        for earlier in (each for each in self._verdicts if each.time < read.time):
            tried = self._verdicts[earlier].items()
            alike = [
                (o, each)
                for o, each in tried
                if verdict.kind == "calls" and each[:3] == verdict[:3]
            ]
            for theirs, result in alike:
                first = Tried(earlier, theirs, result, [each for each, _ in alike])
                yield from decided_before(first, Tried(read, other, verdict, [other]), self._nodes)


def _share_a_trial(ours: Mapping[Other, TrialResult], theirs: Mapping[Other, TrialResult]) -> bool:
    return any(
        each.decisions is theirs[other].decisions
        for other, each in ours.items()
        if other in theirs and each.decisions
    )


def _untried(decisions: Sequence[Decision], tried: Iterable[int | None]) -> int | None:
    """Return the middle candidate of a set that goes its own way at a test, and is untried."""
    taken = 1 | sum(2 << index for index in set(tried) if index is not None)
    for each in (each for decision in decisions for each in decision.sets if not each & taken):
        members = [index for index in range(CANDIDATES) if each >> index + 1 & 1]
        return members[len(members) // 2]
    return None


def _guesses(read: Read, verdicts: dict[Other, TrialResult]) -> Iterator[Guess]:
    """Yield what other values change, worst first. That a value is finite counts as no guess."""
    if read.origin is None or read.origin.kind == "finite":
        return
    kinds = ("calls", "unknown") if read.origin.kind == "choice" else ("calls", "sizes", "unknown")
    for kind, (other, verdict) in itertools.product(kinds, verdicts.items()):
        if verdict.kind == kind and verdict.kind != "same" and other not in NOT_FINITE:
            yield Guess(
                place=read.place,
                source=read.source,
                supposing=read.value.supposing(other),
                changes=verdict.kind,
                expected=verdict.expected,
                actual=verdict.actual,
            )
