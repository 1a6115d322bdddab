"""Whether a value that Python reads decides the schedule, found by going on with other values.

Each line that reads a stand-in, or a batch's data, leaves a copy of the rank behind. Once the rank
has ended, ``trials`` has the copies go on.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

import torch

from meshtrace._torch import frames
from meshtrace.capture.observers.provenance import Provenance
from meshtrace.capture.steps import Steps
from meshtrace.fence.inside import Fence
from meshtrace.fence.views import ChangeFeed
from meshtrace.ir import Finding
from meshtrace.ir.lineage import DATA
from meshtrace.simulation.linking.mailbox import Mail, Mailbox
from meshtrace.simulation.origins import Origin
from meshtrace.worker.branches.copies import Copy, Resumed
from meshtrace.worker.branches.drift import Drift
from meshtrace.worker.branches.errors import is_cut_off, is_raised_on_purpose
from meshtrace.worker.branches.other_values import others_for
from meshtrace.worker.branches.readers import is_loading, place_of_read, reading_frame
from meshtrace.worker.branches.reads import Read
from meshtrace.worker.branches.replays import MAX_OPS, Order, Replay
from meshtrace.worker.branches.trials import Trials
from meshtrace.worker.performing import Process
from meshtrace.worker.tasks import RankTrace

MAX_READS = 48


class Alternatives:
    def __init__(self, process: Process, mailbox: Mailbox, fence: Fence) -> None:
        self._process, self._mailbox, self._fence = process, mailbox, fence
        self._reads: dict[Hashable, Read] = {}
        #: The nodes of what was read at each place.
        self._values: dict[Hashable, list[int]] = defaultdict(list)
        self._first_left_out: str | None = None
        self._replay: Replay | None = None
        #: The size of the rank's log of changes to files when its latest copy was made.
        self._changes_at_copy = 0

    def follow(self, steps: Steps, provenance: Provenance) -> None:
        self._stream, self._steps, self._provenance = steps.stream, steps, provenance

    def read(
        self, values: torch.Tensor, tensors: Sequence[torch.Tensor], origin: Origin | None
    ) -> torch.Tensor:
        """The values that Python gets for these tensors: other ones in a copy."""
        reader = reading_frame() if origin or self._steps.current else None
        if reader is None or not values.numel() or self._stream.under_way.is_trial:
            return values
        contents = self._provenance.contents
        node = contents.joined(list(map(contents.value, tensors)))
        if origin is None and (not contents.nodes[node].traits & DATA or is_loading()):
            return values
        place = place_of_read(reader)
        if self._replay is None:
            self._values[place].append(node)
            try:
                self._note(place, values, origin, reader)
            except Resumed as resumed:
                self._become_a_copy(resumed)
        return values if self._replay is None else self._replay.read(place, values, reader)

    def _note(
        self, place: Hashable, values: torch.Tensor, origin: Origin | None, reader: FrameType
    ) -> None:
        """A copy that the rank has left far behind is replaced, since it would take long to run."""
        read, steps = self._reads.get(place), self._steps
        source = frames.source_name(frames.file_of(reader), reader.f_lineno)
        if read is None and len(self._reads) == MAX_READS:
            self._first_left_out = self._first_left_out or source
            return
        calls = len(self._stream.notes.journal.collectives)
        if read is not None:
            read.visit(calls, reader, steps.current)
        if read is None or (steps.current > read.step and steps.ops - read.ops > MAX_OPS):
            if read is not None:
                read.copy.close()
            facts = (steps.current, steps.ops, None if origin else reader)
            self._changes_at_copy = self._fence.view.changes().size()
            new = Read(place, source, origin, others_for(values), Copy(), *facts)
            new.visit(calls, reader, steps.current)
            new.only_fetches |= read is not None and read.only_fetches
            self._reads[place] = new

    def _become_a_copy(self, resumed: Resumed) -> None:
        self._process.send = lambda message: None
        self._fence.become_trial(self._changes_at_copy)
        self._mailbox.cut_off(resumed.order.mail, ChangeFeed(self._fence.view))
        self._replay = Replay(resumed, self._steps, self._provenance, self._mailbox)

    @contextmanager
    def ending_copies(self) -> Iterator[None]:
        """A copy that raises in the block never gets out of it."""
        try:
            yield
        except BaseException as error:
            if self._replay is not None:
                pretended = self._fence.pretended_lines().values()
                if not is_raised_on_purpose(error) and (not all(pretended) or is_cut_off(error)):
                    self._replay.give_up()
                if pretended and all(pretended):  # The rank got a real answer there.
                    self._replay.abandon()
                self._replay.raised()
            raise

    def abandon_copy(self) -> None:
        if self._replay is not None:
            self._replay.abandon()

    def explored(self, trace: RankTrace, peers: Sequence[int], *, was_stopped: bool) -> RankTrace:
        """For a rank that has ended with this trace. A copy replies instead."""
        if self._replay is not None:
            self._replay.end(len(trace.collectives))
        reads = sorted(self._reads.values(), key=lambda read: read.time)
        steps, mailbox = self._steps, self._mailbox
        order = Order(
            other=None,
            reads=(),
            calls=trace.collectives,
            visits=(),
            starts=steps.starts,
            updates=steps.updates,
            mail=Mail(mailbox.history, mailbox.sent, {}),
            was_stopped=was_stopped,
            fetching={read.place for read in reads if read.only_fetches},
        )
        trials = Trials(order, Drift(self._provenance, peers), self._process.say)
        findings, balanced, branches = trials.run(reads)
        if self._first_left_out:
            message = (
                f"values are read in more than {MAX_READS} places, so no other values were tried "
                "from this one on"
            )
            findings.append(Finding.of("value-dependent", message, source=self._first_left_out))
        lineage = self._provenance.lineage(n for nodes in self._values.values() for n in nodes)
        return dataclasses.replace(
            trace,
            findings=(*trace.findings, *findings),
            stand_ins=tuple(balanced),
            lineage=dataclasses.replace(lineage, reads=dict(self._values), branches=branches),
        )
