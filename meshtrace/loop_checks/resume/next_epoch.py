"""Compares the first steps of the epoch after that of a save in the middle of one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meshtrace.loop_checks.resume import epochs
from meshtrace.loop_checks.resume.facts import ResumeFacts, StepFacts
from meshtrace.loop_checks.resume.problems import Found


class _Turn(NamedTuple):
    """A loader, or else the innermost loop, begins anew after so many steps of either run."""

    key: int | None
    old: int
    new: int
    #: The depth of the loop over epochs, if the epoch goes on nevertheless.
    outer: int | None


class NextEpoch:
    def __init__(
        self,
        first: ResumeFacts,
        restart: ResumeFacts,
        saved: int,
        differ: Callable[[Sequence[tuple[StepFacts, StepFacts]]], bool] | None,
    ) -> None:
        """``differ`` compares the batches of some steps. It is None on another number of ranks."""
        self._olds, self._news = list(first.onwards.values()), list(restart.onwards.values())
        self._differ = differ
        is_followed = bool(self._news) and min(first.onwards, default=0) == saved + 1 > 1
        self._was_too_slow = is_followed and (first.was_too_slow or restart.was_too_slow)
        self._keys = epochs.loaders_of([first.steps[saved], self._olds[0]]) if is_followed else []
        self._turns = self._find_turns() if is_followed else []

    def _find_turns(self) -> list[_Turn]:
        """Find them by the loaders' places, or by the loops if another loader comes first."""
        turns = [each for each in map(self._turn_of, self._keys) if each]
        by_loops = _rounds_left(self._olds) == _rounds_left(self._news) and self._turn_of(None)
        is_first = by_loops and all(by_loops.old < each.old for each in turns)
        return [by_loops] if by_loops and is_first and not self._reads_on(by_loops) else turns

    def _turn_of(self, key: int | None) -> _Turn | None:
        if key is not None and not any(key in each.fetched for each in self._news):
            return None
        old, new = (epochs.next_epoch(each, key) for each in (self._olds, self._news))
        if not (old and new):
            return None
        return _Turn(key, old, new, epochs.outer_loop(*self._olds[old - 1 : old + 1]))

    def _reads_on(self, turn: _Turn) -> bool:
        """Return whether a loader goes on from where it was, although its loop begins anew."""
        return bool(epochs.loaders_of(self._olds[turn.old - 1 : turn.old + 1]))

    def obstacle(self) -> str | None:
        """Return why the next epoch is not compared, if it should have been."""
        if any(map(self._goes_unnoticed, self._turns)):
            if (epochs.epoch_loop(self._olds) or 0) > 1:
                return "a while loop goes over its loaders, and cannot be skipped"
            return "its epoch's number stays the same when batches are skipped"
        if self._was_too_slow:
            return "it takes too long to skip the rest of its batches"
        for turn in (each for each in self._turns if self._differ and each.outer is not None):
            is_last = self._olds[turn.old].loops[turn.outer or 0].left == 0
            if not (is_last or any(self._next_rounds(turn))):
                return "it has too many training loops in a row"
        return None

    def _goes_unnoticed(self, turn: _Turn) -> bool:
        """A script that works its epoch out from its steps does not see that one was cut short."""
        is_kept = epochs.keeps_its_epoch(self._olds[0], self._olds[turn.old])
        return bool(is_kept) and turn.outer is None

    def fault(self) -> Found | None:
        turns = (each for each in self._turns if not self._goes_unnoticed(each))
        return next((fault for turn in turns for fault in self._faults_at(turn)), None)

    def _faults_at(self, turn: _Turn) -> Iterator[Found]:
        what = "epoch" if turn.outer is None else "loader"
        if n := self._skipped(turn):
            yield "skips again", what, "batch" if n == 1 else f"{n:,} batches"
        old, new = self._next_rounds(turn)
        if old and new and (n := self._loaders_skipped(old, new)):
            yield "skips rounds", "round" if n == 1 else f"{n:,} rounds"
        if self._has_other_batches(turn.old, turn.new):
            yield "next epoch", what
        if old and new and self._has_other_batches(old, new):
            yield "next epoch", "epoch"

    def _next_rounds(self, turn: _Turn) -> tuple[int | None, int | None]:
        """Return how many steps of either run come before the next epoch."""
        if (depth := turn.outer) is None:
            return turn.old, turn.new
        old = epochs.next_round(self._olds, turn.old, depth)
        return old, epochs.next_round(self._news, turn.new, depth)

    def _loaders_skipped(self, old: int, new: int) -> int:
        """Return how many rounds the restart leaves out of a loop that lies between two others."""
        before, after = self._olds[old - 1 : old + 1]
        if not self._differ or epochs.begins_a_stage(before, after):
            return 0
        between = range(epochs.shared_loops(before, after) or 1, epochs.epoch_loop(self._news) or 0)
        return max((self._rounds_skipped(depth, old, new) for depth in between), default=0)

    def _has_other_batches(self, old: int, new: int) -> bool:
        pairs = list(zip(self._olds[old:], self._news[new:][: epochs.COMPARED], strict=False))
        return bool(self._differ and old == new and len(self._keys) < 2 and self._differ(pairs))

    def _skipped(self, turn: _Turn) -> int:
        """Return how many batches the restart leaves out."""
        if (key := turn.key) is not None:
            steps = self._news[turn.new :][: epochs.COMPARED]
            places = [each.fetched[key].place for each in steps if key in each.fetched]
            # On other ranks, a step may take more batches, and fetch them all before it begins.
            ahead = 0 if self._differ else max(places[:2]) - places[0] - 1
            if (skipped := places[0] - self._olds[turn.old].fetched[key].place) > max(ahead, 0):
                return skipped
        depth = epochs.epoch_loop(self._news)
        return self._rounds_skipped(depth, turn.old, turn.new) if self._differ and depth else 0

    def _rounds_skipped(self, depth: int, old: int, new: int) -> int:
        """Loops may differ in length by chance, but hardly by just what the restart has skipped."""
        steps = self._olds[old], self._news[new], self._news[0]
        wanted, got, at_first = (_left_in(each, depth) for each in steps)
        return max(wanted - got, 0) if wanted and got is not None and got == at_first else 0


def _left_in(step: StepFacts, depth: int) -> int | None:
    return step.loops[depth].left if depth < len(step.loops) else None


def _rounds_left(steps: Sequence[StepFacts]) -> int | None:
    return _left_in(steps[0], depth) if (depth := epochs.epoch_loop(steps)) else None
