"""A running rank: what it reports, and what we conclude when it does not."""

import contextlib
import re
import select
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from traceback import FrameSummary, StackSummary
from typing import Literal

from meshtrace._torch import frames
from meshtrace.ir.journal import Journal, decode_entry
from meshtrace.ir.remedies import fitted
from meshtrace.machine.files.views import FileChange, View
from meshtrace.machine.network.payloads import Answer, Ask, Post
from meshtrace.tracing.failures.advice import advice_for_stack
from meshtrace.tracing.failures.failure import Failure, format_frames
from meshtrace.tracing.plans import RankSpec
from meshtrace.tracing.processes.children import TICK
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.protocol import Activity, Done, JournalLine, Paused, SoFar
from meshtrace.tracing.results import Hints, RankResult

#: A line of the user's that waits in C++, where no frame shows it.
_WAITING_LINE = re.compile(r"(?<!Event\(\))\.wait\(\)|wait_tensor|\.synchronize\(")
_CRASH = re.compile(r"SIG(SEGV|BUS|ABRT|FPE|ILL)")
#: So many messages of one rank are read at a time, so that a busy rank starves no other.
_MESSAGES_A_TURN = 1000


class RankProcess:
    """The caller's handle on the process of one rank."""

    def __init__(
        self,
        loader: Loader,
        spec: RankSpec,
        view: View | None,
        mail: Callable[[Post | Ask], None] = lambda message: None,
    ) -> None:
        self._mail, self._scratch, self._view = mail, loader.scratch, view
        self.activity, self._has_real_peers = (
            Activity("starting"),
            spec.plan.machine.peers == "gloo",
        )
        self._is_job = spec.plan.mesh is None
        self.child = loader.fork(spec, view)
        self.started = time.monotonic()
        self.journal = Journal()
        self.done = self.is_paused = False
        #: The reason that it has given for its last pause, if it has asked to be held.
        self.held_for: object = None
        #: After a time-out: whether it was waiting for a peer.
        self.was_waiting = False
        #: Once it is done it has one of these, or neither if it was ended for another's fault.
        self.result: RankResult | None = None
        self.failure: Failure | None = None
        self.so_far: RankResult | None = None
        #: What it has sent at the end of its later steps. It may have failed there too.
        self.later: RankResult | None = None
        #: What it had noticed about other ranks before it failed.
        self.hints = Hints()

    @property
    def is_alive(self) -> bool:
        return not self.child.is_closed

    def changed_files(self) -> list[FileChange]:
        return [FileChange(*each) for each in self._view.changes().read()] if self._view else []

    def answer(self, answer: Answer) -> None:
        with contextlib.suppress(OSError):  # That the rank has died shows at the next read.
            self.child.channel.send(answer)

    def read(self) -> None:
        try:
            message = self.child.channel.recv()
        except (EOFError, OSError):
            self._fail("died", self.child.cause_of_death())
            return
        match message:
            case JournalLine(line):
                self.journal.add(decode_entry(line))
            case Post() | Ask():
                self._mail(message)
            case Activity():
                self.activity = message
            case Hints():
                self.hints = message
            case SoFar(result):
                self.so_far = result
            case Paused(result, reason):
                self.held_for = reason
                self.is_paused, self.result = True, self.result or result
            case RankResult():
                self.later = message
            case Done(result) if self.result:
                self.done, self.later = True, result
            case Done(result):
                self.done, self.result = True, result
            case Failure():
                self._end_with(message)

    def _end_with(self, failure: Failure) -> None:
        if failure.advice:
            failure = replace(failure, advice=fitted(failure.advice, is_job=self._is_job))
        if self._scratch and self._view:
            failure = self._scratch.judged(failure, self._view, self.activity.since)
        self.done, self.failure = True, failure

    def _fail(self, kind: Literal["died", "timed out"], cause: str) -> None:
        stack = frames.printed_frames(self.child.stack())[::-1]
        self.was_waiting = self.activity.waits_for_peers or _waits_for_a_peer(stack)
        failure = Failure(
            kind,
            cause,
            frames.last_user_line(stack),
            detail=tuple(format_frames(stack)),
            advice=advice_for_stack(frame.filename for frame in stack),
        )
        is_in_an_op = stack and frames.owner_of(stack[-1].filename) is frames.CodeOwner.MESHTRACE
        if _CRASH.search(cause) and is_in_an_op and not self._has_real_peers:
            whole = "".join(StackSummary.from_list(stack).format()).rstrip()
            failure = Failure("not simulated", f"it {cause}", failure.source, internals=whole)
        self._end_with(failure)


def time_out(ranks: Sequence[RankProcess], timeout: float) -> None:
    """Mark ranks as timed out. All are asked for their stacks first, so these are of one moment."""
    for rank in ranks:
        rank.child.ask_for_stack()
    for rank in ranks:
        rank._fail("timed out", f"{timeout:g} s")


def _waits_for_a_peer(stack: Sequence[FrameSummary]) -> bool:
    """Return whether a stack waits for a peer.

    The wait is in C++, so the innermost frame that is no plumbing decides.
    """
    for frame in reversed(stack):
        if not frames.is_plumbing(frame.filename):
            return (
                frames.owner_of(frame.filename) is frames.CodeOwner.GENERATED
                or any(part.holds(frame.filename) for part in frames.COMMUNICATION)
                or bool(_WAITING_LINE.search(frame.line or ""))
            )
    return False


def poll(ranks: Iterable[RankProcess], timeout: float = TICK) -> None:
    """Wait a moment for news from the ranks that are not done."""
    running = {rank.child.channel.fileno(): rank for rank in ranks if not rank.done}
    channels = select.poll()  # Those of multiprocessing are far slower.
    for each in running:
        channels.register(each, select.POLLIN)
    ready = channels.poll(timeout * 1000) if running else []
    for rank in () if ready else running.values():
        rank.child.drain()
    for _ in range(_MESSAGES_A_TURN):
        for channel, _ in ready:
            running[channel].read()
            if running[channel].done:
                channels.unregister(channel)
        if not (ready := channels.poll(0)):
            break
