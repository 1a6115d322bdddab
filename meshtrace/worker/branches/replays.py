"""A copy's side: it goes on with other values, and replies as soon as it can tell what changes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Literal, NamedTuple, NoReturn

import torch

from meshtrace.capture.events import CallStarted
from meshtrace.capture.steps import Steps
from meshtrace.capture.stream import Stream
from meshtrace.ir import Collective
from meshtrace.simulation.linking.letters import Answer
from meshtrace.worker.branches.copies import Resumed, when_stuck
from meshtrace.worker.branches.other_values import Other, other_values

#: A copy is followed for so many ops, and then to the end of its step.
MAX_OPS = 5000


class Order(NamedTuple):
    other: Other
    #: The places of the reads that get it. The copy was made at the first.
    reads: Sequence[Hashable]
    #: What the rank went on to do: its calls, how many of them it had started each time that it
    #: came to the first read's line and at the start of each step, and its peers' answers.
    calls: Sequence[Collective]
    visits: Sequence[int]
    starts: Sequence[int]
    answers: dict[Hashable, Answer]


class Verdict(NamedTuple):
    kind: Literal["same", "sizes", "calls", "unknown"]
    #: The call that the rank made, and the one that the copy makes in its place.
    expected: Collective | None = None
    actual: Collective | None = None
    #: The reads that got other values, and after which the copy was followed without an error.
    tried: Collection[Hashable] = ()


class Replay:
    def __init__(self, resumed: Resumed, stream: Stream, steps: Steps) -> None:
        self.order: Order = resumed.order
        self._reply, self._steps = resumed.reply, steps
        self._calls = stream.notes.journal.collectives
        self._changed: list[Hashable] = []
        self._first_step, self._first_op = steps.current, steps.ops
        self._verdict = Verdict("same")
        stream.listen(CallStarted, self._see_call)
        before, steps.at_start = steps.at_start, lambda step: self._see_step(step, before)
        when_stuck(self.abandon)

    def read(self, place: Hashable, values: torch.Tensor) -> torch.Tensor:
        """A copy that comes round to its line again with fewer calls made has skipped some."""
        if place not in self.order.reads:
            return values
        if place == self.order.reads[0]:
            visits, count = self.order.visits, self._changed.count(place)
            self._require(visits[count] if count < len(visits) else visits[-1] + 1)
        self._changed.append(place)
        return other_values(values, self.order.other, len(self._changed) - 1)

    def end(self, count: int) -> NoReturn:
        self._require(len(self.order.calls))
        if count > len(self.order.calls):
            self._reply(Verdict("calls", None, self._calls[len(self.order.calls)]))
        self._finish()

    def raised(self) -> NoReturn:
        """A job that stops with an error has no other schedule."""
        self._reply(self._verdict)

    def abandon(self) -> NoReturn:
        """Between two steps, it is usually the thread of a data loader that a copy lacks."""
        is_through = self._steps.is_between_steps or self._steps.current > self._first_step
        if not (is_through or self._verdict.actual):
            self._reply(Verdict("unknown"))
        self._finish()

    def _finish(self) -> NoReturn:
        self._reply(self._verdict._replace(tried=set(self._changed)))

    def _expected(self, index: int) -> Collective | None:
        return self.order.calls[index] if index < len(self.order.calls) else None

    def _see_call(self, event: CallStarted) -> None:
        for index, call in zip(event.indices, event.collectives, strict=True):
            expected = self._expected(index)
            if expected is None and self._steps.is_at_limit:
                continue  # It may be of the step after the last, and is judged at the end.
            if expected is None or _what(expected) != _what(call):
                self._reply(Verdict("calls", expected, call))
            if expected.signature != call.signature and not (call.pickled or self._verdict.actual):
                self._verdict = Verdict("sizes", expected, call)

    def _see_step(self, step: int, before: Callable[[int], None]) -> None:
        before(step)
        if self._steps.ops - self._first_op > MAX_OPS and step <= len(self.order.starts):
            self._require(self.order.starts[step - 1])
            self._finish()

    def _require(self, count: int) -> None:
        if len(self._calls) < min(count, len(self.order.calls)):
            self._reply(Verdict("calls", self._expected(len(self._calls))))


def _what(call: Collective) -> Hashable:
    return call.kind, call.group, call.channel, call.root, call.peer
