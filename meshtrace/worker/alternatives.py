"""Whether a stand-in decides the schedule, found by going on from its read with other values.

Each line that reads one leaves a copy of the rank behind. Once the rank has ended, the copy goes on
with other values, and its calls are held against those that the rank went on to make.
"""

import bisect
import dis
import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Literal, NamedTuple, NoReturn

import torch

from meshtrace._torch import frames
from meshtrace.capture.events import CallStarted
from meshtrace.capture.steps import Steps
from meshtrace.capture.stream import Stream
from meshtrace.ir import Collective, Finding
from meshtrace.ir.traces import BalancedSize
from meshtrace.simulation.files.overlay import Overlay
from meshtrace.simulation.linking.letters import Answer
from meshtrace.simulation.linking.mailbox import Mailbox
from meshtrace.simulation.origins import Origin
from meshtrace.worker.copies import Copy, Resumed, when_idle
from meshtrace.worker.performing import Process

MAX_READS = 48
#: A copy is followed for so many ops, and then to the end of its step. One that the rank has left
#: further behind than this is replaced at the line's next read in a later step.
MAX_OPS = 5000
_FLOATS = {"NaN": math.nan, "0": 0.0, "1e12": 1e12}


@dataclass(eq=False)
class _Read:
    source: str | None
    origin: Origin
    #: The other values to try, by their names.
    others: Sequence[str]
    copy: Copy
    step: int
    ops: int
    time: float = field(default_factory=time.monotonic)
    #: How many calls the rank had started each time that it came to this line, from the copy on.
    visits: list[int] = field(default_factory=list)


class _Order(NamedTuple):
    other: str
    calls: Sequence[Collective]
    visits: Sequence[int]
    starts: Sequence[int]
    answers: dict[Hashable, Answer]


class _Verdict(NamedTuple):
    kind: Literal["same", "sizes", "calls", "unknown"]
    #: The call that the rank made, and the one that the copy makes in its place.
    expected: Collective | None = None
    actual: Collective | None = None


class _Replay:
    """The copy's side, which replies as soon as it can tell."""

    def __init__(self, resumed: Resumed, site: Hashable, stream: Stream, steps: Steps) -> None:
        self.order: _Order = resumed.order
        self.site, self._reply, self._steps = site, resumed.reply, steps
        self._calls, self._visits = stream.notes.journal.collectives, 0
        self._first_step, self._first_op = steps.current, steps.ops
        self._verdict = _Verdict("same")
        stream.listen(CallStarted, self._see_call)
        before, steps.at_start = steps.at_start, lambda step: self._see_step(step, before)
        when_idle(self.abandon)

    def _expected(self, index: int) -> Collective | None:
        return self.order.calls[index] if index < len(self.order.calls) else None

    def _see_call(self, event: CallStarted) -> None:
        for index, call in zip(event.indices, event.collectives, strict=True):
            expected = self._expected(index)
            if expected is None and self._steps.is_at_limit:
                continue  # It may be of the step after the last, and is judged at the end.
            if expected is None or _what(expected) != _what(call):
                self._reply(_Verdict("calls", expected, call))
            if expected.signature != call.signature and not call.pickled:
                self._verdict = (
                    self._verdict if self._verdict.actual else _Verdict("sizes", expected, call)
                )

    def _see_step(self, step: int, before: Callable[[int], None]) -> None:
        before(step)
        if self._steps.ops - self._first_op > MAX_OPS and step <= len(self.order.starts):
            self._require(self.order.starts[step - 1])
            self._reply(self._verdict)

    def visit(self) -> None:
        """A copy that comes round to the line again with fewer calls made has skipped some."""
        visits, self._visits = self.order.visits, self._visits + 1
        self._require(visits[self._visits - 1] if self._visits <= len(visits) else visits[-1] + 1)

    def _require(self, count: int) -> None:
        if len(self._calls) < min(count, len(self.order.calls)):
            self._reply(_Verdict("calls", self._expected(len(self._calls))))

    def end(self, count: int) -> NoReturn:
        self._require(len(self.order.calls))
        if count > len(self.order.calls):
            self._reply(_Verdict("calls", None, self._calls[len(self.order.calls)]))
        self._reply(self._verdict)

    def raised(self) -> NoReturn:
        """A job that stops with an error has no other schedule."""
        self._reply(self._verdict)

    def abandon(self) -> NoReturn:
        ends = [*self.order.starts, len(self.order.calls)]
        is_through = len(self._calls) >= ends[self._first_step] or self._verdict.actual
        self._reply(self._verdict if is_through else _Verdict("unknown"))


class Alternatives:
    def __init__(self, process: Process, mailbox: Mailbox, files: Overlay | None) -> None:
        self._process, self._mailbox, self._files = process, mailbox, files
        self._reads: dict[Hashable, _Read] = {}
        self._first_left_out: str | None = None
        self._replay: _Replay | None = None

    def follow(self, stream: Stream, steps: Steps) -> None:
        self._stream, self._steps = stream, steps

    def read(self, values: torch.Tensor, origin: Origin) -> torch.Tensor:
        """The values that Python gets for a made-up tensor: other ones in a copy."""
        reader = _reading_frame()
        if reader is None or not values.numel() or self._stream.under_way.is_trial:
            return values
        users = (
            each for each in frames.outwards(reader) if frames.is_user_file(frames.file_of(each))
        )
        site = tuple((each.f_code, each.f_lineno) for each in users), _instruction(reader)
        if self._replay is None:
            try:
                self._note(site, values, origin, reader)
            except Resumed as resumed:
                self._become_a_copy(resumed, site)
        if self._replay is None or site != self._replay.site:
            return values
        self._replay.visit()
        return _other_values(values, self._replay.order.other)

    def _note(
        self, site: Hashable, values: torch.Tensor, origin: Origin, reader: FrameType
    ) -> None:
        read, steps = self._reads.get(site), self._steps
        source = frames.source_name(frames.file_of(reader), reader.f_lineno)
        if read is None and len(self._reads) == MAX_READS:
            self._first_left_out = self._first_left_out or source
            return
        if read is None or (steps.current > read.step and steps.ops - read.ops > MAX_OPS):
            if read is not None:
                read.copy.close()
            read = _Read(source, origin, _others(values), Copy(), steps.current, steps.ops)
            self._reads[site] = read
        read.visits.append(len(self._stream.notes.journal.collectives))

    def _become_a_copy(self, resumed: Resumed, site: Hashable) -> None:
        self._replay = _Replay(resumed, site, self._stream, self._steps)
        self._process.send = lambda message: None
        self._mailbox.cut_off(self._replay.order.answers)
        if self._files:
            self._files.branch_off()

    @contextmanager
    def ending_copies(self) -> Iterator[None]:
        """A copy that raises in the block never gets out of it."""
        try:
            yield
        except BaseException:
            if self._replay is not None:
                self._replay.raised()
            raise

    def abandon_copy(self) -> None:
        if self._replay is not None:
            self._replay.abandon()

    def explore(self, count: int) -> tuple[list[Finding], list[BalancedSize]]:
        """For a rank that has ended after ``count`` calls. A copy replies instead."""
        if self._replay is not None:
            self._replay.end(count)
        findings, balanced = list[Finding](), []
        calls, ended = self._stream.notes.journal.collectives[:count], time.monotonic()
        for read in self._reads.values():
            self._process.say(f"trying other values at {read.source}")
            facts = (calls, read.visits, self._steps.starts, self._mailbox.history)
            orders = [_Order(other, *facts) for other in read.others]
            replies = read.copy.run(orders, 20 + 5 * (ended - read.time))
            read.copy.close()
            verdicts = {
                o: v or _Verdict("unknown") for o, v in zip(read.others, replies, strict=True)
            }
            if read.origin.kind == "choice" and any(v.kind == "sizes" for v in verdicts.values()):
                balanced.append(BalancedSize(read.source, read.origin.source))
            findings += itertools.islice(_findings(read, verdicts), 1)
        if self._first_left_out:
            message = (
                f"stand-ins are read in more than {MAX_READS} places, so no other values were "
                "tried from this one on"
            )
            findings.append(Finding.of("value-dependent", message, source=self._first_left_out))
        return findings, balanced


def _findings(read: _Read, verdicts: dict[str, _Verdict]) -> Iterator[Finding]:
    """That no value is NaN or infinite is no guess: it is what a healthy run is."""
    if read.origin.kind == "finite":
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
            lines.append(f"  With {other} in its place, {_difference(verdict)}.")
        yield Finding.of("value-dependent", "\n".join(lines), source=read.source)


def _difference(verdict: _Verdict) -> str:
    old, new = (c and f"{c.kind} at {c.source}" for c in (verdict.expected, verdict.actual))
    if verdict.kind == "sizes":
        return f"the {old} has other sizes"
    if old and new:
        return f"the {new} runs in place of the {old}"
    return f"the {old} does not run" if old else f"the {new} runs as well"


def _what(call: Collective) -> Hashable:
    return call.kind, call.group, call.channel, call.root, call.peer


def _others(values: torch.Tensor) -> Sequence[str]:
    if values.dtype is torch.bool:
        return ["the opposite"]
    if values.dtype.is_floating_point or values.dtype.is_complex:
        return list(_FLOATS)
    return ["0", "a larger number"] if values.bool().any() else ["1", "a larger number"]


def _other_values(values: torch.Tensor, other: str) -> torch.Tensor:
    if other == "the opposite":
        return ~values
    if other == "a larger number":
        return values * 2 + 100
    return torch.full_like(values, 1 if other == "1" else _FLOATS[other])


def _reading_frame() -> FrameType | None:
    """The user's frame that gets the value, unless it only makes text of it."""
    if threading.current_thread() is not threading.main_thread():
        return None
    for frame in frames.outwards():
        file = frames.file_of(frame)
        if not (frames.is_plumbing(file) or frames.DTENSOR.holds(file)):
            return frame if frames.is_user_file(file) and not _only_formats(frame) else None
    return None


@cache
def _instructions(code: CodeType) -> tuple[list[int], list[str]]:
    listed = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    return [each.offset for each in listed], [each.opname for each in listed]


def _instruction(frame: FrameType) -> int:
    """Python 3.11 may make a call from the PRECALL before its CALL."""
    is_early = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL"
    return bisect.bisect_right(_instructions(frame.f_code)[0], frame.f_lasti) - 1 + is_early


def _only_formats(frame: FrameType) -> bool:
    """Whether the value goes straight into an f-string."""
    first, *rest = _instructions(frame.f_code)[1][_instruction(frame) :][:4]
    after = (name for name in rest if name not in ("LOAD_CONST", "CONVERT_VALUE"))
    return (next(after, "") if first.startswith("CALL") else first).startswith("FORMAT_")
