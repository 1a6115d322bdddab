"""Ranks among simulated peers: those that are chosen, and those whose values they ask for."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from meshtrace.errors import UsageError
from meshtrace.machine.files.views import FileChange
from meshtrace.machine.network.broker import Broker
from meshtrace.machine.network.payloads import GO_ON, Absence, Answer, Payload
from meshtrace.tracing.assembly import assemble
from meshtrace.tracing.choosing.chooser import MAX_AUTO_RANKS, Chooser
from meshtrace.tracing.later.followed import ENDING_SECONDS, LOOP_SECONDS, Followed
from meshtrace.tracing.plans import Plan, RankSpec
from meshtrace.tracing.processes.loaders import Loader, cores
from meshtrace.tracing.processes.ranks import RankProcess, time_out
from meshtrace.tracing.results import Run
from meshtrace.tracing.teams.team import RANK_BYTES, Team, free_memory

_PREVIEW_SECONDS = 3.0
#: So many ranks may each use every core, since often only one of them has work for forks.
_SHARING = 4
AtHold = Callable[[Sequence[FileChange], Sequence[int], Any], int | None]


class SimulatedTeam(Team):
    def __init__(
        self,
        loader: Loader,
        plan: Plan,
        timeout: float,
        chooser: Chooser,
        *,
        is_sound: Callable[[Run], bool],
        at_hold: AtHold,
        preview: Callable[[Run, str], None],
    ) -> None:
        """Only a run that ``is_sound`` is followed past its traced steps.

        ``at_hold`` gets the files, the ranks and the reason once one has asked to be held, and all
        others wait. It returns the last step to follow, or None to leave that as it is.
        """
        super().__init__(loader, plan, timeout)
        self._is_sound, self._at_hold, self._preview = is_sound, at_hold, preview
        #: What is known, what the ranks do next, and when to say so if they are still at it.
        self._known: tuple[Run, str, float] | None = None
        self._has_traced = False
        self._seconds = min(LOOP_SECONDS, timeout / 2)
        #: The ranks that have gone on after their traced steps, and when they are to leave.
        self._followed: list[int] = []
        self._deadline: float | None = None
        self._replays, self._ran_out_of_time = True, False
        self._chooser, self._broker = chooser, Broker()
        self._view = loader.new_team(network=plan.network)
        self._queue = list(chooser.chosen)
        #: When the ranks were last looked at, and those that were then waiting for a peer.
        self._time, self._waiting = time.monotonic(), set[int]()
        self._has_chosen_all = False
        room = max(MAX_AUTO_RANKS, free_memory() // RANK_BYTES)
        if chooser.start_together and len(self._queue) > room:
            self.refusal = UsageError(
                f"{len(self._queue):,} ranks would have to run at once, and this machine has room "
                f"for {room}. Choose fewer with --ranks."
            )
            self._queue, self._has_chosen_all = [], True

    @property
    def busy(self) -> int:
        return len(self.running.keys() - self._broker.blocked())

    @property
    def is_done(self) -> bool:
        return self._has_chosen_all

    def start(self, idle_cores: int, *, is_first: bool) -> int:
        due = self._queue[: None if self._chooser.start_together else max(idle_cores, 0)]
        self._start(due)
        return len(due)

    def _start(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number in self._queue:
                self._queue.remove(number)
            if number not in self.ranks:
                spec = RankSpec(
                    plan=self.plan,
                    rank=number,
                    contributors=self._chooser.contributors,
                    is_sample=self._chooser.is_sample,
                    kinds=self._chooser.kinds,
                    replays=self._replays,
                    cores=max(1, cores() * _SHARING // max(len(self._chooser.chosen), _SHARING)),
                    patience=self._seconds * (1 + ENDING_SECONDS / LOOP_SECONDS),
                )
                view = self._view.for_member() if self._view else None
                mail = partial(self._broker.take, number)
                self.ranks[number] = RankProcess(self.loader, spec, view, mail)

    def update(self) -> None:
        self._enforce_timeout()
        for rank in self.ranks.values():
            if rank.done:
                rank.child.close()
        self._start(self._chooser.admit(self._broker.wanted(objects=True), are_needed=True))
        self._start(self._chooser.admit_senders(self._broker.wanted(objects=False)))
        running = self.running
        is_held = bool(self._followed) and any(rank.is_paused for rank in self.ranks.values())
        more_will_start = bool(self._queue) or is_held
        answers = self._broker.answers(running, self._absence, more_will_start=more_will_start)
        for number, answer in answers:
            running[number].answer(answer)
        self._waiting = self._broker.blocked()
        self._tell_what_is_known()
        if self._followed:
            self._follow()
        elif not (running or self._queue or self._has_chosen_all):
            # More are chosen only once all are in, so that it does not matter which was faster.
            failed = {number: self.ranks[number].hints for number in self.failures}
            self._queue = self._chooser.more(self.results, failed)
            is_in_doubt = any(each.kind == "not simulated" for each in self.failures.values())
            was_misled = is_in_doubt or self._broker.was_misled(self._chooser.contributors)
            if was_misled and not self._queue and self._chooser.count_all():
                self._start_over()
            self._has_chosen_all = not (self._queue or self._go_on())

    def _tell_what_is_known(self) -> None:
        so_far = {n: r.so_far for n, r in self.ranks.items() if r.so_far and r.so_far.finished}
        if so_far and len(so_far) == len(self.ranks) and not (self._has_traced or self._queue):
            self._has_traced, due = True, time.monotonic() + _PREVIEW_SECONDS
            self._known = (assemble(self.plan, so_far, {}), "trying other values", due)
        if self._known and time.monotonic() > self._known[2]:
            (run, doing, _), self._known = self._known, None
            self._preview(run, doing)

    def _go_on(self) -> bool:
        """Let the ranks that have paused after their traced steps go on, if that is worth it."""
        paused = [number for number, rank in self.ranks.items() if rank.is_paused]
        is_whole = not self.failures and all(each.finished for each in self.results.values())
        if not (paused and is_whole and self._is_sound(run := self._run())):
            return False
        self._known = (run, "following its loop", time.monotonic() + _PREVIEW_SECONDS)
        self._followed, self._deadline = list(self.ranks), time.monotonic() + self._seconds
        self._broker.go_on(self.plan.until)
        self._release(paused)
        return True

    def _release(self, numbers: Iterable[int]) -> None:
        alongside = dict.fromkeys(self._followed, Payload("go on"))
        for rank in map(self.ranks.__getitem__, numbers):
            rank.is_paused, rank.started = False, time.monotonic()
            rank.answer(Answer(GO_ON, alongside, last_step=self._broker.last_step))

    def _follow(self) -> None:
        broker, ranks = self._broker, self.ranks
        if any(r.later.report(Followed).needs_no_replays for r in ranks.values() if r.later):
            self._replays, self._followed = False, []
            return self._start_over()
        # A rank that is started only to send something has its own pause after the traced steps.
        self._release(n for n, r in ranks.items() if r.is_paused and n not in self._followed)
        held = [number for number, rank in ranks.items() if rank.is_paused]
        if held and self._waiting.issuperset(self.running):
            start, reason = time.monotonic(), ranks[held[0]].held_for
            last = self._at_hold(self._changed_files(), self._followed, reason)
            broker.last_step = last or broker.last_step
            self._deadline = self._deadline and self._deadline + time.monotonic() - start
            self._release(held)
        if self._deadline and time.monotonic() > self._deadline:
            self._deadline, self._ran_out_of_time = None, broker.step + 1 < (broker.last_step or 0)
            broker.last_step = min(broker.step + 1, broker.last_step or 0)
        self._has_chosen_all = not (held or self.running.keys() & self._followed)
        return None

    def _changed_files(self) -> list[FileChange]:
        changes = {change for rank in self.ranks.values() for change in rank.changed_files()}
        return sorted(changes, key=lambda change: change.time)

    def _start_over(self) -> None:
        """Run all chosen ranks afresh, so that each gets the values of those that came late."""
        self.close()
        self.ranks, self._broker, self._queue = {}, Broker(), list(self._chooser.chosen)
        self._view = self.loader.new_team(network=self.plan.network)

    def _enforce_timeout(self) -> None:
        """Stop the ranks that have taken too long.

        The time that a rank waits for a peer counts as that peer's.
        """
        before, self._time = self._time, time.monotonic()
        for number, rank in self.running.items():
            if number in self._waiting:
                rank.started += self._time - before
            if self._time - rank.started > self.timeout:
                time_out([rank], self.timeout)

    def _absence(self, number: int) -> Absence | None:
        if (rank := self.ranks.get(number)) is None:
            return "untraced"
        if not rank.done:
            is_stopped = rank.is_paused and not self._followed
            return "stopped" if is_stopped else self._broker.has_left(number)
        return "stopped" if rank.result and rank.result.was_stopped else "ended"

    def _run(self) -> Run:
        results, failures, is_shown = self.results, self.failures, self._chooser.is_shown
        if self._followed:
            results, failures = (
                {n: results[n].with_later(self.ranks[n].later) for n in self._followed},
                {},
            )
        # A rank that ran only to send values matters if one that was asked for waited in vain.
        if all(each.finished for rank, each in results.items() if is_shown(rank)):
            results = {rank: each for rank, each in results.items() if is_shown(rank)}
            failures = {rank: each for rank, each in failures.items() if is_shown(rank)}
        later = {n: failure for n in results if (failure := self.ranks[n].failure)}
        run = assemble(self.plan, results, failures).with_problems(*self._chooser.problems())
        return replace(
            run,
            later_failures=later,
            ran_out_of_time=self._ran_out_of_time,
            files=self._changed_files(),
        )
