"""Finds out whether a value that Python reads decides the schedule, by going on with other values.

At each line that reads a stand-in, a batch's data, a clock or a random number, the rank forks a
snapshot of itself. Once the rank has ended, ``trials`` resumes the snapshots with other values.
"""

import os
import re
import traceback
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch

from meshtrace._torch import frames
from meshtrace._torch.compiler import is_compiling
from meshtrace.capture.custom_ops import ReadsValues
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.errors import SimulationFailed
from meshtrace.ir.layout import Layout
from meshtrace.ir.lineage import DATA, Form
from meshtrace.loop_checks.branches.chance import hearing_chance
from meshtrace.loop_checks.branches.drift import Drift
from meshtrace.loop_checks.branches.errors import is_cut_off, is_raised_on_purpose
from meshtrace.loop_checks.branches.other_values import DrawnValue, TensorValue, Value
from meshtrace.loop_checks.branches.outcomes import MAX_READS, TriedReads
from meshtrace.loop_checks.branches.readers import (
    is_loading,
    place_of_chance,
    place_of_read,
    reading_frame,
)
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import MAX_OPS, Replay, TrialOrder
from meshtrace.loop_checks.branches.snapshots import Resumed, Snapshot
from meshtrace.loop_checks.branches.trials import Trials
from meshtrace.machine.files.views import ChangeFeed
from meshtrace.machine.network.mailbox import Mail
from meshtrace.machine.network.payloads import Payload
from meshtrace.machine.stand_ins import AmongSimulatedPeers
from meshtrace.machine.tensors.origins import Origin
from meshtrace.tracing.failures.failure import Raised
from meshtrace.tracing.rank import Rank, RankObserver

#: A test of a tensor may take a few more ops before it raises.
_MAX_OPS_TO_FAILURE = 4
_TYPOS = (NameError, AttributeError, ImportError, TypeError)


class Branches(RankObserver):
    """Among gloo peers it does nothing, since a fork could not talk to them."""

    def __init__(self, rank: Rank, *, only_choices: bool = False) -> None:
        """With ``only_choices``, it tries nothing but choices, such as a router's."""
        super().__init__(rank)
        self._only_choices = only_choices
        self._steps, self._provenance = rank.steps, rank.capture.observer(Provenance)
        self._reads: dict[Hashable, Read] = {}
        #: The nodes of what was read at each place.
        self._values: dict[Hashable, list[int]] = defaultdict(list)
        self._first_left_out: str | None = None
        #: Set in a process that was resumed from a snapshot.
        self._replay: Replay | None = None
        #: The size of the rank's log of changes to files when its latest snapshot was made.
        self._changes_at_snapshot = 0
        #: The place at which a stand-in was last read, and how many ops had run by then.
        self._latest: tuple[Hashable, int] = (None, 0)
        self._is_tried = False
        if isinstance(rank.stand_ins, AmongSimulatedPeers) and rank.process.fence:
            self._is_tried, self._fence = True, rank.process.fence
            self._mailbox, rank.stand_ins.values.reader = rank.stand_ins.mailbox, self._read

    @property
    def _is_on(self) -> bool:
        """A child that the script has forked, as to load data, is no rank."""
        return self._is_tried and self.rank.process.pid == os.getpid()

    def _read(
        self, values: torch.Tensor, tensors: Sequence[torch.Tensor], origin: Origin | None
    ) -> torch.Tensor:
        """Return the values that Python gets for these tensors: other ones in a trial."""
        if origin and self.stream.under_way.is_trial:
            raise ReadsValues
        reader = reading_frame() if self._is_on and (origin or self._steps.current) else None
        if reader is None or not values.numel() or self.stream.under_way.is_trial:
            return values
        contents = self._provenance.contents
        node = contents.joined(list(map(contents.value, tensors)))
        if origin is None and (not contents.nodes[node].traits & DATA or is_loading()):
            return values
        value = TensorValue(values, is_choice=origin is not None and origin.kind == "choice")
        return self._heard(place_of_read(reader), reader, value, node, origin)

    def _read_chance(self, reader: FrameType, value: Value, state: int | None) -> Any:
        """Return the time or the random number that the user's code gets."""
        # In the set-up, packages mostly want a name or a seed.
        is_due = self._steps.current or (
            state is not None and frames.is_own_file(frames.file_of(reader))
        )
        if not (self._is_on and is_due and self.stream.in_step) or reading_frame() is not reader:
            return value.actual
        if is_loading() or is_compiling() or self.stream.under_way.is_trial:
            return value.actual
        form, numbers = (Form.CLOCK, self.rank.number) if state is None else (Form.DRAWN, state)
        node = self._provenance.contents.add(form, numbers=numbers, frame=reader)
        return self._heard(place_of_chance(reader), reader, value, node, None)

    def _heard(
        self, place: Hashable, reader: FrameType, value: Value, node: int, origin: Origin | None
    ) -> Any:
        if self._replay is None:
            self._values[place].append(node)
            self._latest = (place, self._steps.ops) if origin else self._latest
            try:
                self._note(place, reader, value, node, origin)
            except Resumed as resumed:
                self._become_a_trial(resumed)
        if self._replay is None:
            return value.actual
        return self._replay.read(place, value, reader, is_new=place not in self._reads)

    def _note(
        self, place: Hashable, reader: FrameType, value: Value, node: int, origin: Origin | None
    ) -> None:
        """Make a snapshot at a new place. One that is far behind is replaced, to save time."""
        read, steps, is_tensor = self._reads.get(place), self._steps, type(value) is TensorValue
        source = frames.source_name(frames.file_of(reader), reader.f_lineno)
        if read is None:
            alike = sum((type(r.value) is TensorValue) is is_tensor for r in self._reads.values())
            if alike == MAX_READS:
                self._first_left_out = self._first_left_out or source
                return
        calls = len(self.stream.notes.journal.collectives)
        if read is not None:
            read.visit(calls, reader, steps.current)
        if read is None or (steps.current > read.step and steps.ops - read.ops > MAX_OPS):
            if read is not None:
                read.snapshot.close()
            facts = (steps.current, steps.ops, reader if is_tensor and not origin else None)
            self._changes_at_snapshot = self._fence.view.changes().size()
            snapshot = Snapshot()
            new = Read(place, source, origin, value.kept(), node, snapshot, *facts)
            new.visit(calls, reader, steps.current)
            new.only_fetches |= read is not None and read.only_fetches
            self._reads[place] = new

    def _become_a_trial(self, resumed: Resumed) -> None:
        self.rank.process.is_muted, self.rank.process.pid = True, os.getpid()
        self._fence.become_trial(self._changes_at_snapshot)
        self._mailbox.cut_off(resumed.order.mail, ChangeFeed(self._fence.view))
        self._replay = Replay(resumed, self._steps, self._provenance, self._mailbox)
        self.rank.helpers.before_own_call = self._replay.add_helpers_calls

    @contextmanager
    def around_script(self) -> Iterator[None]:
        """Catch a trial's exception, and reply to the rank from here."""
        chance = hearing_chance(self._read_chance, lambda: self._steps.current)
        try:
            with chance if self._is_on else nullcontext():
                yield
        except BaseException as error:
            if self._replay is not None:
                pretended = self._fence.pretended_lines().values()
                if not is_raised_on_purpose(error) and (not all(pretended) or is_cut_off(error)):
                    self._replay.give_up()
                if pretended and all(pretended):  # The rank got a real answer there.
                    self._replay.abandon()
                self._replay.raised(Raised.of(error).source)
            if read := self._stand_in_behind(error):
                raise SimulationFailed(
                    f"{Raised.of(error).summary}\n  The value read at {read.source} is a "
                    "stand-in, and with another the script goes on. --real runs a small job with "
                    "its true values."
                ).with_traceback(error.__traceback__) from error
            raise

    def _stand_in_behind(self, error: BaseException) -> Read | None:
        """Return the read of a stand-in that has just made the script fail, if one has."""
        place, ops = self._latest
        read, has_ended = self._reads.get(place), isinstance(error, SystemExit) and not error.code
        is_recent = self._steps.ops - ops <= _MAX_OPS_TO_FAILURE
        if (
            not (read and read.origin and is_recent)
            or has_ended
            or self.rank.process.pid != os.getpid()
        ):
            return None
        source, self._is_tried = Raised.of(error).source, False
        is_a_check = is_raised_on_purpose(error) or isinstance(error, AssertionError | SystemExit)
        if (isinstance(error, _TYPOS) or _is_behind_a_test(error)) and not is_a_check:
            return None
        return read if self._trials([read]).gets_past(read, source, is_a_check=is_a_check) else None

    def _trials(self, reads: Sequence[Read]) -> Trials:
        rank, steps = self.rank, self._steps
        order = TrialOrder(
            other=None,
            reads=(),
            calls=self.stream.notes.journal.collectives[: steps.end],
            visits=(),
            starts=steps.starts,
            updates=steps.updates,
            mail=Mail(self._mailbox.history, self._mailbox.sent, {}),
            was_stopped=rank.was_stopped,
            fetching={read.place for read in reads if read.only_fetches},
            by_helpers=rank.helpers.calls,
        )
        drift = Drift(self._provenance, rank.spec.contributors)
        return Trials(order, drift, self._provenance.contents.nodes, rank.process.say)

    def _without_shared_draws(self) -> Iterator[Read]:
        """Yield the reads, but for random numbers that all ranks draw alike. Most are of those."""
        rank, nodes = self.rank, self._provenance.contents.nodes
        hashes = {
            read: zlib.crc32(repr([read.place, *(nodes[n].numbers for n in states)]).encode())
            for read in self._reads.values()
            if type(read.value) is DrawnValue and (states := self._values[read.place])
        }
        shared = frozenset(hashes.values())
        if shared:
            own = Payload("stopped" if rank.was_stopped else "ended", draws=shared)
            for theirs in self._mailbox.exchange_last(own, tuple(rank.spec.contributors)):
                shared &= theirs.draws if theirs else frozenset()
        for read in self._reads.values():
            if hashes.get(read) in shared:
                read.snapshot.close()
            else:
                yield read

    def report(self) -> TriedReads | None:
        """Run the trials. In a trial, this replies to the rank instead."""
        rank, steps = self.rank, self._steps
        calls = self.stream.notes.journal.collectives[: steps.end]
        if self._replay is not None:
            if rank.lacked_a_peer:
                self._replay.abandon()
            self._replay.end(len(calls))
        if not (self._is_on and rank.finished):
            return None
        self._is_tried = False
        reads = sorted(self._without_shared_draws(), key=lambda read: read.time)
        if self._only_choices:
            reads = [read for read in reads if read.origin and read.origin.kind == "choice"]
        guesses, balanced, branches = self._trials(reads).run(reads)
        self._provenance.also_needed += (n for nodes in self._values.values() for n in nodes)
        layout = Layout(*self.stream.groups.mesh())
        rank.hints.groups_to_compare += (
            layout.members(call, rank.number)
            for branch in branches
            for call in (branch.expected, branch.actual)
            if call and set(call.axes) <= layout.mesh.keys()
        )
        return TriedReads(
            values=dict(self._values),
            branches=branches,
            guesses=guesses,
            balanced=balanced,
            first_left_out=self._first_left_out,
        )


def _is_behind_a_test(error: BaseException) -> bool:
    """Return whether an error comes from the body of an ``if`` that is written on one line."""
    own = [f for f in traceback.extract_tb(error.__traceback__) if frames.is_user_file(f.filename)]
    return any(re.match(r"(el)?if .*: \S", frame.line or "") for frame in own[-1:])
