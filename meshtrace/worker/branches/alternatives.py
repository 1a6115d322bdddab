"""Whether a stand-in decides the schedule, found by going on from its read with other values.

Each line that reads one leaves a copy of the rank behind. Once the rank has ended, the copy goes on
with other values, and its calls are held against those that the rank went on to make.
"""

import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import get_args

import torch

from meshtrace._torch import frames
from meshtrace.capture.steps import Steps
from meshtrace.capture.stream import Stream
from meshtrace.ir import Finding
from meshtrace.ir.traces import BalancedSize
from meshtrace.simulation.files.overlay import Overlay
from meshtrace.simulation.linking.mailbox import Mailbox
from meshtrace.simulation.origins import Origin
from meshtrace.worker.branches.copies import Copy, Resumed
from meshtrace.worker.branches.other_values import Other, others_for
from meshtrace.worker.branches.readers import place_of_read, reading_frame
from meshtrace.worker.branches.replays import MAX_OPS, Order, Replay, Verdict
from meshtrace.worker.performing import Process

MAX_READS = 48


@dataclass(eq=False)
class _Read:
    place: Hashable
    source: str | None
    origin: Origin
    others: Sequence[Other]
    copy: Copy
    step: int
    ops: int
    time: float = field(default_factory=time.monotonic)
    #: How many calls the rank had started each time that it came to this line, from the copy on.
    visits: list[int] = field(default_factory=list)
    verdicts: dict[Other, Verdict] = field(default_factory=dict)


class Alternatives:
    def __init__(self, process: Process, mailbox: Mailbox, files: Overlay | None) -> None:
        self._process, self._mailbox, self._files = process, mailbox, files
        self._reads: dict[Hashable, _Read] = {}
        self._first_left_out: str | None = None
        self._replay: Replay | None = None

    def follow(self, stream: Stream, steps: Steps) -> None:
        self._stream, self._steps = stream, steps

    def read(self, values: torch.Tensor, origin: Origin) -> torch.Tensor:
        """The values that Python gets for a made-up tensor: other ones in a copy."""
        reader = reading_frame()
        if reader is None or not values.numel() or self._stream.under_way.is_trial:
            return values
        place = place_of_read(reader)
        if self._replay is None:
            try:
                self._note(place, values, origin, reader)
            except Resumed as resumed:
                self._become_a_copy(resumed)
        return values if self._replay is None else self._replay.read(place, values)

    def _note(
        self, place: Hashable, values: torch.Tensor, origin: Origin, reader: FrameType
    ) -> None:
        """A copy that the rank has left far behind is replaced, since it would take long to run."""
        read, steps = self._reads.get(place), self._steps
        source = frames.source_name(frames.file_of(reader), reader.f_lineno)
        if read is None and len(self._reads) == MAX_READS:
            self._first_left_out = self._first_left_out or source
            return
        if read is None or (steps.current > read.step and steps.ops - read.ops > MAX_OPS):
            if read is not None:
                read.copy.close()
            others = others_for(values)
            read = _Read(place, source, origin, others, Copy(), steps.current, steps.ops)
            self._reads[place] = read
        read.visits.append(len(self._stream.notes.journal.collectives))

    def _become_a_copy(self, resumed: Resumed) -> None:
        self._replay = Replay(resumed, self._stream, self._steps)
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
        self._count, self._ended = count, time.monotonic()
        reads = sorted(self._reads.values(), key=lambda read: read.time)
        for other in get_args(Other):
            for _, alike in itertools.groupby(reads, lambda read: read.step):
                self._try(other, [read for read in alike if other in read.others])
        findings, balanced = list[Finding](), []
        for read in reads:
            read.copy.close()
            kinds = [verdict.kind for verdict in read.verdicts.values()]
            if read.origin.kind == "choice" and "sizes" in kinds:
                balanced.append(BalancedSize(read.source, read.origin.source))
            findings += itertools.islice(_findings(read), 1)
        if self._first_left_out:
            message = (
                f"stand-ins are read in more than {MAX_READS} places, so no other values were "
                "tried from this one on"
            )
            findings.append(Finding.of("value-dependent", message, source=self._first_left_out))
        return findings, balanced

    def _try(self, other: Other, reads: Sequence[_Read]) -> None:
        """Most numbers are only logged, which one run can show for all of them."""
        numbers = [read for read in reads if read.origin.kind != "choice"]
        if other != "the opposite" and len(numbers) > 1:
            verdict = self._run(other, numbers)
            for read in numbers if verdict.kind == "same" else ():
                if read.place in verdict.tried:
                    read.verdicts[other] = verdict
        for read in (read for read in reads if other not in read.verdicts):
            read.verdicts[other] = self._run(other, [read])

    def _run(self, other: Other, reads: Sequence[_Read]) -> Verdict:
        first, calls = reads[0], self._stream.notes.journal.collectives[: self._count]
        self._process.say(f"trying other values at {first.source}")
        facts = (calls, first.visits, self._steps.starts, self._mailbox.history)
        order = Order(other, [read.place for read in reads], *facts)
        return first.copy.run(order, 20 + 5 * (self._ended - first.time)) or Verdict("unknown")


def _findings(read: _Read) -> Iterator[Finding]:
    """That no value is NaN or infinite is no guess: it is what a healthy run is."""
    if read.origin.kind == "finite":
        return
    kinds = ("calls", "unknown") if read.origin.kind == "choice" else ("calls", "sizes", "unknown")
    for kind, (other, verdict) in itertools.product(kinds, read.verdicts.items()):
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


def _difference(verdict: Verdict) -> str:
    old, new = (c and f"{c.kind} at {c.source}" for c in (verdict.expected, verdict.actual))
    if verdict.kind == "sizes":
        return f"the {old} has other sizes"
    if old and new:
        return f"the {new} runs in place of the {old}"
    return f"the {old} does not run" if old else f"the {new} runs as well"
