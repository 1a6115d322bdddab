"""A trial: it resumes a snapshot with other values, and replies once it can tell what changes."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from meshtrace._torch import frames
from meshtrace._torch.stepping import before_each_compile
from meshtrace.capture.events import CallStarted, TrainingStarted
from meshtrace.capture.steps import Steps
from meshtrace.ir import Collective
from meshtrace.loop_checks.branches.drift import Ending
from meshtrace.loop_checks.branches.other_values import (
    CANDIDATES,
    NOT_FINITE,
    DrawnValue,
    Other,
    Value,
)
from meshtrace.loop_checks.branches.rate_drift import RateEnding
from meshtrace.loop_checks.branches.readers import place_of_read
from meshtrace.loop_checks.branches.snapshots import Resumed, when_stuck
from meshtrace.loop_checks.branches.turns import Jump, log_jumps
from meshtrace.machine.network.mailbox import Changed, Mail, Mailbox
from meshtrace.tracing.following.decisions import Decision
from meshtrace.tracing.following.functions import Follower
from meshtrace.tracing.following.hooks import Hooks
from meshtrace.tracing.following.sources import Sources
from meshtrace.tracing.following.values import per_rank

#: A trial is followed for so many ops, and then to the end of its step.
MAX_OPS = 5000
#: So many times at one place, it works out which other values its tests would tell apart.
_MAX_FOLLOWED = 2


class TrialOrder(NamedTuple):
    #: None leaves the values as they are.
    other: Other | None
    #: The places of the reads that get it. The snapshot was made at the first.
    reads: Sequence[Hashable]
    #: What the rank went on to do: its calls, and how many of them it had started each time that
    #: it came to the first read's line, at the start of each step and of its training, and after
    #: each backward.
    calls: Sequence[Collective]
    visits: Mapping[Hashable, Sequence[int]]
    starts: Sequence[int]
    trainings: Sequence[int | None]
    updates: Sequence[int]
    mail: Mail
    was_stopped: bool
    #: The places in functions that only fetch a batch, and that may try again for another.
    fetching: Collection[Hashable]
    #: The indices of the calls that other threads made. A fork does not have those threads.
    by_helpers: Collection[int]
    #: How many jumps from line to line to log.
    jumps: int = 0
    #: It ends at the start of the step after this one, or sooner.
    last_step: int = sys.maxsize
    is_later: bool = False
    #: Following a value replaces the trace function with which a ``while`` loop is left.
    may_trace: bool = True
    #: In later steps: the values by which the rank's schedulers have judged a plateau.
    metrics: Sequence[float] = ()


class TrialResult(NamedTuple):
    kind: Literal["same", "sizes", "calls", "unknown"]
    #: The call that the rank made, and the one that the trial makes in its place.
    expected: Collective | None = None
    actual: Collective | None = None
    #: The reads that got other values, and after which the trial was followed without an error.
    tried: Collection[Hashable] = ()
    ending: Ending | RateEnding | None = None
    #: The payloads in which the trial has sent other values than the rank did.
    told: Mapping[Hashable, Changed] = {}
    jumps: Sequence[Jump] = ()
    #: The tests that the other values went into. Their sets are of candidates, from bit 1 on.
    #: Bit 0 stands for the value that was tried.
    decisions: Sequence[Decision] = ()
    #: The places of truth values that the trial has read, and the rank never did.
    new_tests: Sequence[Hashable] = ()
    raised_at: str | None = None


class Replay:
    def __init__(
        self,
        resumed: Resumed,
        steps: Steps,
        ending: Callable[[int | None], Ending | RateEnding],
        mailbox: Mailbox,
    ) -> None:
        """``ending`` tells what has become of the weights by the start of a step, or at the end."""
        self.order: TrialOrder = resumed.order
        self._send, self._steps = resumed.reply, steps
        self._ending, self._mailbox = ending, mailbox
        self._calls = steps.stream.notes.journal.collectives
        self._changed: list[Hashable] = []
        self._visits: Counter[Hashable] = Counter()
        #: How many calls have been held against the rank's. Replayed ones come with no event.
        self._compared = len(self._calls)
        self._readers: dict[Hashable, tuple[FrameType, int]] = {}
        self._first_step, self._first_op, self._first_done = steps.current, steps.ops, steps.done
        self._verdict = TrialResult("same")
        self._jumps: list[Jump] = []
        self._new_tests: dict[Hashable, None] = {}
        self._follower = Follower(0, 1 + CANDIDATES, Sources(), notes_losses=False)
        self._hooks: Hooks | None = None
        steps.stream.listen(CallStarted, self._see_call)
        steps.at_start.append(self._see_step)
        self._is_before_training = not (steps.is_training or steps.is_between_steps)
        steps.stream.listen(TrainingStarted, lambda _: self._see_training())
        before_each_compile(self._see_compile)
        when_stuck(self.abandon)
        if self.order.jumps:
            log_jumps(self._see_jump, lambda: len(self._calls))

    def read(self, place: Hashable, value: Value, reader: FrameType, *, is_new: bool) -> Any:
        """Return the values for a read.

        If the trial is back at its first line with fewer calls made, it has skipped some.
        """
        order = self.order
        if place not in order.reads:
            if is_new and value.truth is not None:
                self._new_tests[place] = None
            return value.actual
        if place in order.fetching and self._readers.get(place) == (reader, self._steps.current):
            self._reply(self._verdict)
        self._readers[place] = (reader, self._steps.current)
        if place == order.reads[0] and (visits := order.visits.get(path := place_of_read(reader))):
            count, self._visits[path] = self._visits[path], self._visits[path] + 1
            self._require(visits[count] if count < len(visits) else visits[-1] + 1)
        self._changed.append(place)
        visit = self._changed.count(place)
        if order.other is None or (isinstance(value, DrawnValue) and visit > _MAX_FOLLOWED):
            return value.actual
        other = value.other(order.other, len(self._changed) - 1)
        is_followed = order.other not in NOT_FINITE and not order.jumps and visit <= _MAX_FOLLOWED
        if is_followed and order.may_trace and (candidates := value.candidates()):
            if self._hooks is None:
                self._hooks = Hooks(self._follower)
                self._hooks.start()
            self._hooks.mark_result(reader, per_rank([value.in_python(other), *candidates], 0))
        return other

    def end(self, count: int) -> NoReturn:
        self._require(len(self.order.calls))
        if count > len(self.order.calls):
            self._reply(TrialResult("calls", None, self._calls[len(self.order.calls)]))
        self._finish(None)

    def raised(self, source: str | None) -> NoReturn:
        """Reply for a trial that has raised.

        A job that fails has no other schedule, unless its backward lost calls.
        """
        if self._first_done < (done := self._steps.done) <= len(self.order.updates):
            self._require(self.order.updates[done - 1])
        self._reply(self._verdict._replace(raised_at=source))

    def give_up(self) -> NoReturn:
        """Reply that the trial cannot be followed, as past a connection that is no web request."""
        self._reply(TrialResult("unknown"))

    def abandon(self) -> NoReturn:
        """Reply for a trial that is stuck.

        Between two steps, it usually lacks only a data loader's thread.
        """
        steps = self._steps
        if steps.is_between_steps:
            self._finish(steps.current + 1)
        if not (steps.current > self._first_step or self._verdict.actual):
            self.give_up()
        self._reply(self._verdict._replace(tried=set(self._changed)))

    def _finish(self, step: int | None) -> NoReturn:
        self._reply(self._verdict._replace(tried=set(self._changed), ending=self._ending(step)))

    def _reply(self, verdict: TrialResult) -> NoReturn:
        if self._hooks:
            self._hooks.finish()
        decisions, told = self._follower.decisions.summary(), self._mailbox.changed
        verdict = verdict._replace(decisions=decisions, new_tests=list(self._new_tests))
        self._send(verdict._replace(told=told, jumps=self._jumps))

    def _expected(self, index: int) -> Collective | None:
        return self.order.calls[index] if index < len(self.order.calls) else None

    def _see_jump(self, jump: Jump) -> None:
        if len(self._jumps) == self.order.jumps:
            self.give_up()
        self._jumps.append(jump)

    def _see_call(self, event: CallStarted) -> None:
        self._compare_replayed(event.indices.start)
        for index, call in zip(event.indices, event.collectives, strict=True):
            self._compare(index, call)
        self._compared = event.indices.stop

    def _compare_replayed(self, end: int) -> None:
        for index in range(self._compared, min(end, len(self._calls))):
            self._compare(index, self._calls[index])
        self._compared = end

    def _compare(self, index: int, call: Collective) -> None:
        expected = self._expected(index)
        if expected is None and self._steps.is_at_limit:
            return  # It may be of the step after the last, and is judged at the end.
        if expected is None and self.order.was_stopped:
            self._finish(None)  # It has skipped only an optimizer's step.
        if expected is None or _what(expected) != _what(call):
            self._reply(TrialResult("calls", expected, call))
        if expected.signature != call.signature and not (call.pickled or self._verdict.actual):
            self._verdict = TrialResult("sizes", expected, call)

    def _see_step(self, step: int) -> None:
        self._compare_replayed(len(self._calls))
        is_far = self._steps.ops - self._first_op > MAX_OPS or step > self.order.last_step
        if is_far and step <= len(self.order.starts):
            self._require(self.order.starts[step - 1])
            self._finish(step)

    def _see_compile(self) -> None:
        """A compiled model's forward is seen to start only after its compile, which takes long."""
        if torch.is_grad_enabled() and not self._steps.is_training and frames.module_calls():
            self._see_training()

    def _see_training(self) -> None:
        """End a trial that has started in a long evaluation, unless the next step is a replay."""
        step, order = self._first_step, self.order
        is_far = self._steps.ops - self._first_op > MAX_OPS and not order.is_later
        is_due = self._is_before_training and self._steps.current == step and is_far
        if is_due and (start := order.trainings[step - 1]) is not None:
            self._require(start)
            self._reply(self._verdict._replace(tried=set(self._changed)))

    def add_helpers_calls(self) -> None:
        while len(self._calls) in self.order.by_helpers and (
            call := self._expected(len(self._calls))
        ):
            self._calls.append(call)

    def _require(self, count: int) -> None:
        self.add_helpers_calls()
        self._compare_replayed(len(self._calls))
        if len(self._calls) < min(count, len(self.order.calls)):
            self._reply(TrialResult("calls", self._expected(len(self._calls))))


def _what(call: Collective) -> Hashable:
    """Return what must be equal on all members, whatever their data.

    FSDP leaves a weight with no gradient out of its call, and tells no peer of that.
    """
    sizes = call.inputs if call.cause and call.cause.by == "FSDP" else None
    return call.kind, call.group, call.channel, call.root, call.peer, sizes
