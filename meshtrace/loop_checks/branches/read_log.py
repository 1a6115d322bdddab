"""The places at which a rank has read values, each with a snapshot that is not far behind."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable
from types import FrameType

from meshtrace._torch import frames
from meshtrace.ir.lineage import Nodes
from meshtrace.loop_checks.branches.later import is_due_again, reaches
from meshtrace.loop_checks.branches.other_values import DrawnValue, TensorValue, Value
from meshtrace.loop_checks.branches.outcomes import MAX_READS
from meshtrace.loop_checks.branches.readers import place_of_read, sums_up
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import MAX_OPS
from meshtrace.loop_checks.branches.snapshots import Snapshot
from meshtrace.machine.network.mailbox import Mailbox
from meshtrace.machine.network.payloads import Payload
from meshtrace.machine.tensors.origins import Origin
from meshtrace.tracing.rank import Rank


class ReadLog:
    def __init__(self, rank: Rank, *, tried_before: Collection[Hashable] = ()) -> None:
        """A log of the later steps is given the places that the traced steps have tried."""
        self._rank, self.tried_before = rank, tried_before
        self.at: dict[Hashable, Read] = {}
        #: In later steps: the snapshot before, in case the script ends right after the latest.
        self._spare: dict[Hashable, Read] = {}
        #: The nodes of what was read at each place.
        self.values: dict[Hashable, list[int]] = defaultdict(list)
        self.first_left_out: str | None = None
        #: The size of the rank's log of changes to files when its latest snapshot was made.
        self.changes_at_snapshot = 0

    def note(
        self, place: Hashable, reader: FrameType, value: Value, node: int, origin: Origin | None
    ) -> None:
        """Make a snapshot at a new place. One that is far behind is replaced, to save time."""
        rank, steps = self._rank, self._rank.steps
        self.values[place].append(node)
        read, is_tensor = self.at.get(place), type(value) is TensorValue
        source = frames.source_name(frames.file_of(reader), reader.f_lineno)
        if read is None:
            alike = sum((type(r.value) is TensorValue) is is_tensor for r in self.at.values())
            if alike == MAX_READS:
                self.first_left_out = self.first_left_out or source
                return
        calls = len(rank.stream.notes.journal.collectives)
        path = place if is_tensor else place_of_read(reader)  # A tensor's place has all callers.
        for each in filter(None, (read, self._spare.get(place))):
            each.visit(path, calls, reader, steps, value)
        if read is None or self._is_far_behind(read):
            if read is not None:
                self._retire(read)
            facts = (steps.current, steps.ops, reader if is_tensor and not origin else None)
            assert rank.process.fence is not None
            self.changes_at_snapshot = rank.process.fence.view.changes().size()
            new = Read(place, source, origin, value.kept(), node, Snapshot(), *facts)
            new.is_summed = rank.stream.is_later and sums_up(reader)
            new.latest = read.latest if read else new.latest
            new.visit(path, calls, reader, steps, value)
            new.only_fetches |= read is not None and read.only_fetches
            self.at[place] = new

    def _retire(self, read: Read) -> None:
        if spare := self._spare.pop(read.place, None):
            spare.snapshot.close()
        if self._rank.stream.is_later and reaches(read, self._rank.steps):
            self._spare[read.place] = read
        else:
            read.snapshot.close()

    def _is_far_behind(self, read: Read) -> bool:
        steps, ops = self._rank.steps.current - read.step, self._rank.steps.ops - read.ops
        is_due = self._rank.stream.is_later and is_due_again(read, steps)
        return steps > 0 and not self._rank.exit and (ops > MAX_OPS or is_due)

    def worth_trying(self, nodes: Nodes, mailbox: Mailbox) -> list[Read]:
        """Return the reads in order, but for random numbers that all ranks draw alike."""
        rank = self._rank
        for place, spare in self._spare.items():
            if reaches(spare, rank.steps):
                self.at[place] = spare
        hashes = {
            read: zlib.crc32(repr([read.place, *(nodes[n].numbers for n in states)]).encode())
            for read in self.at.values()
            if type(read.value) is DrawnValue and (states := self.values[read.place])
        }
        shared = frozenset(hashes.values())
        if shared:
            own = Payload("stopped" if rank.was_stopped else "ended", draws=shared)
            for theirs in mailbox.exchange_last(own, tuple(rank.spec.contributors)):
                shared &= theirs.draws if theirs else frozenset()
        for read in (read for read, each in hashes.items() if each in shared):
            read.snapshot.close()
        reads = (read for read in self.at.values() if hashes.get(read) not in shared)
        return sorted(reads, key=lambda read: read.time)
