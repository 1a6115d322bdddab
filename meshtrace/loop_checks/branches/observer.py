"""Finds out whether a value that Python reads decides the schedule, by going on with other values.

At each line that reads a stand-in, a batch's data, a clock or a random number, the rank forks a
snapshot of itself. Once the rank has ended, ``trials`` resumes the snapshots with other values.
"""

import gc
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch

from meshtrace._torch import frames
from meshtrace._torch.compiler import is_compiling
from meshtrace.capture.custom_ops import ReadsValues
from meshtrace.capture.provenance.contents import Place
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.errors import SimulationFailed
from meshtrace.ir.lineage import DATA, Form
from meshtrace.loop_checks.branches.chance import hearing_chance
from meshtrace.loop_checks.branches.conclusion import Conclusion
from meshtrace.loop_checks.branches.drift import ending
from meshtrace.loop_checks.branches.errors import is_cut_off, is_raised_on_purpose
from meshtrace.loop_checks.branches.other_values import TensorValue, Value
from meshtrace.loop_checks.branches.outcomes import (
    LaterReads,
    Trend,
    TriedReads,
)
from meshtrace.loop_checks.branches.rate_drift import RateDrift
from meshtrace.loop_checks.branches.read_log import ReadLog
from meshtrace.loop_checks.branches.readers import (
    only_cuts,
    place_of_chance,
    place_of_read,
    reading_frame,
)
from meshtrace.loop_checks.branches.reads import Read
from meshtrace.loop_checks.branches.replays import Replay
from meshtrace.loop_checks.branches.snapshots import Resumed
from meshtrace.loop_checks.branches.trends import (
    Trending,
    TrendOrder,
    TrendTrial,
    may_move,
)
from meshtrace.loop_checks.replicas.rate_observer import LearningRates
from meshtrace.machine.files.views import ChangeFeed
from meshtrace.machine.stand_ins import AmongSimulatedPeers
from meshtrace.machine.tensors.origins import Origin
from meshtrace.tracing.failures.failure import Raised
from meshtrace.tracing.later.steps import LaterSteps
from meshtrace.tracing.rank import Rank, RankObserver

#: A test of a tensor may take a few more ops before it raises.
_MAX_OPS_TO_FAILURE = 4


class Branches(RankObserver):
    """Among gloo peers it does nothing, since a fork could not talk to them."""

    def __init__(
        self, rank: Rank, *, only_choices: bool = False, trend: Trend | None = None
    ) -> None:
        """With ``only_choices``, it tries nothing but choices, such as a router's.

        The stand-ins of later steps follow the ``trend``.
        """
        super().__init__(rank)
        self._only_choices, self._trend = only_choices, trend
        self._steps, self._provenance = rank.steps, rank.capture.observer(Provenance)
        self.goes_on = self._provenance.goes_on = not only_choices
        self._trending = Trending(None)
        self._rates = RateDrift(rank.capture.observer(LearningRates), rank.spec.contributors)
        self._reads = ReadLog(rank)
        #: Set in a process that was resumed from a snapshot.
        self._replay: Replay | TrendTrial | None = None
        #: The place at which a stand-in was last read, and how many ops had run by then.
        self._latest: tuple[Hashable, int] = (None, 0)
        self._is_tried = False
        if isinstance(rank.stand_ins, AmongSimulatedPeers) and rank.process.fence:
            self._is_tried, self._fence = True, rank.process.fence
            self._mailbox, rank.stand_ins.values.reader = rank.stand_ins.mailbox, self._read

    def after_traced_steps(self) -> None:
        self._reads = ReadLog(self.rank, tried_before=set(self._reads.at))
        if self._trend:
            self.rank.capture.observer(LaterSteps).has_trend = True
        self._is_tried, self._trending = True, Trending(self._trend)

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
        is_choice = origin is not None and origin.kind == "choice"
        if self._only_choices and not origin:
            return values
        contents = self._provenance.contents
        node = contents.joined(list(map(contents.value, tensors)))
        is_data = contents.nodes[node].traits & DATA
        if origin is None and (not is_data or only_cuts(reader) or frames.is_loading()):
            return values
        place, value = place_of_read(reader), TensorValue(values, is_choice=is_choice)
        if not (self.stream.is_later and may_move(origin)):
            return self._heard(place, reader, value, node, origin)
        offset, step = int(tensors[0].storage_offset()), self._steps.done
        if self._trend:
            value = TensorValue(
                self._trending.moved(place, values, offset, step), is_choice=is_choice
            )
        heard = self._heard(place, reader, value, node, origin)
        # A trial of a trend starts inside that call.
        return heard if self._trend else self._trending.moved(place, heard, offset, step)

    def _read_chance(self, reader: FrameType, value: Value, state: int | None) -> Any:
        """Return the time or the random number that the user's code gets."""
        # In the set-up, packages mostly want a name or a seed.
        is_due = self._steps.current or (
            state is not None and frames.is_own_file(frames.file_of(reader))
        )
        is_due = is_due and self.stream.in_step and not self._only_choices
        if not (self._is_on and is_due) or reading_frame() is not reader:
            return value.actual
        if frames.is_loading() or is_compiling() or self.stream.under_way.is_trial:
            return value.actual
        form, numbers = (Form.CLOCK, self.rank.number) if state is None else (Form.DRAWN, state)
        node = self._provenance.contents.add(form, numbers=numbers, place=Place(reader))
        return self._heard(place_of_chance(reader), reader, value, node, None)

    def _heard(
        self, place: Hashable, reader: FrameType, value: Value, node: int, origin: Origin | None
    ) -> Any:
        is_old = not origin and place in self._reads.tried_before
        if is_old and not frames.is_own_file(frames.file_of(reader)):
            return value.actual  # A package's logger reads the clock at many places.
        if self._replay is None:
            self._latest = (place, self._steps.ops) if origin else self._latest
            try:
                self._reads.note(place, reader, value, node, origin)
            except Resumed as resumed:
                self._become_a_trial(resumed)
        if self._replay is None:
            return value.actual
        return self._replay.read(place, value, reader, is_new=place not in self._reads.at)

    def _become_a_trial(self, resumed: Resumed) -> None:
        self.rank.process.is_muted, self.rank.process.pid = True, os.getpid()
        self._fence.become_trial(self._reads.changes_at_snapshot)
        self._mailbox.cut_off(resumed.order.mail, ChangeFeed(self._fence.view))
        self.rank.watch_only_with(self, self._provenance)
        if self._steps.done:  # Until then, optimizers are sought among the collector's objects.
            gc.freeze()  # A collection would copy every page of the fork.
        if isinstance(resumed.order, TrendOrder):
            self._trending.trend = resumed.order.trend
            self._replay = TrendTrial(resumed, self._steps)
            return
        self._rates.become_a_trial(resumed.order.metrics)
        weights = partial(ending, self._provenance, self._provenance.contents.unknown())
        end = self._rates.ending if self.stream.is_later else weights
        self._replay = Replay(resumed, self._steps, end, self._mailbox)
        self.rank.helpers.before_own_call = self._replay.add_helpers_calls

    @contextmanager
    def around_script(self) -> Iterator[None]:
        """Catch a trial's exception, and reply to the rank from here."""
        chance = hearing_chance(self._read_chance, lambda: self._steps.current)
        try:
            with chance if self._is_on else nullcontext():
                yield
        except BaseException as error:
            if isinstance(self._replay, TrendTrial):
                self._replay.give_up()
            if self._replay is not None:
                pretended = self._fence.pretended_lines().values()
                if not is_raised_on_purpose(error) and (not all(pretended) or is_cut_off(error)):
                    self._replay.give_up()
                if pretended and all(pretended):  # The rank got a real answer there.
                    self._replay.abandon()
                self._replay.raised(Raised.of(error).source)
            if not self.stream.is_later and (read := self._stand_in_behind(error)):
                raise SimulationFailed(
                    f"{Raised.of(error).summary}\n  The value read at {read.source} is a "
                    "stand-in, and with another the script goes on. --real runs a small job with "
                    "its true values."
                ).with_traceback(error.__traceback__) from error
            raise

    def _stand_in_behind(self, error: BaseException) -> Read | None:
        """Return the read of a stand-in that has just made the script fail, if one has."""
        place, ops = self._latest
        read = self._reads.at.get(place)
        has_ended = isinstance(error, SystemExit) and not error.code
        is_recent = self._steps.ops - ops <= _MAX_OPS_TO_FAILURE
        if (
            not (read and read.origin and is_recent)
            or has_ended
            or self.rank.process.pid != os.getpid()
        ):
            return None
        self._is_tried = False
        return read if self._conclusion().is_due_to(error, read) else None

    def _conclusion(self) -> Conclusion:
        return Conclusion(self.rank, self._reads, self._mailbox, self._rates)

    def report(self) -> TriedReads | LaterReads | None:
        """Run the trials. In a trial, this replies to the rank instead."""
        rank, steps = self.rank, self._steps
        if isinstance(self._replay, TrendTrial):
            self._replay.give_up()
        if self._replay is not None:
            if rank.lacked_a_peer or not rank.finished:
                self._replay.abandon()
            self._replay.end(len(self.stream.notes.journal.collectives[: steps.end]))
        # What goes wrong in the script's ending says nothing of the steps before it.
        has_left = rank.exit and (rank.has_raised or rank.lacked_a_peer)
        if not (self._is_on and (rank.finished or has_left)):
            return None
        self._is_tried = False
        if self.stream.is_later:
            return self._conclusion().of_later_steps(has_trend=self._trend is not None)
        return self._conclusion().of_traced_steps(only_choices=self._only_choices)
