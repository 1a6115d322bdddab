"""Notes the evaluations and saves that a cut skips, and the lines from which others have run."""

import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import CodeType

import msgspec
import torch

from meshtrace._torch import frames
from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.ir.traces import Unreached
from meshtrace.loop_checks.ahead.conditions import Gauge, Restarting
from meshtrace.loop_checks.ahead.counts import LOOKS_IN_A_ROW
from meshtrace.loop_checks.ahead.length import Rest
from meshtrace.loop_checks.ahead.observer import LoopLength
from meshtrace.loop_checks.ahead.sources import is_read_class
from meshtrace.loop_checks.ahead.spots import all_spots
from meshtrace.loop_checks.ahead.walk import Spot
from meshtrace.loop_checks.unreached.check import Skipped, Skips
from meshtrace.loop_checks.unreached.reading import Waiting, function_of, waiting_in
from meshtrace.loop_checks.unreached.unrun import unrun_in
from meshtrace.tracing.later.trainers import running_trainer
from meshtrace.tracing.rank import Rank, RankObserver


class SkippedWork(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        #: What waited at the last look, and the step of that look.
        self._waiting, self._step = list[Waiting](), 0
        #: The step in which each gauge was first seen, and its count there.
        self._first: dict[Hashable, tuple[int, int]] = {}
        #: By their kinds and lines. None for one that the real job would not come to either.
        self._judged: dict[tuple[str, str], Skipped | None] = {}
        self._called = set[tuple[str, str]]()
        #: The lines that ran at a forward or a save, and whether that may have been for training.
        self._running = set[tuple[str, CodeType, int, bool]]()

    def around_script(self) -> AbstractContextManager[object]:
        """The length's observer is made after this one, whose looks tell if it is needed."""
        self._length = self.rank.capture.observer(LoopLength).wanted_if(self._is_work_waiting)
        return nullcontext()

    def _is_work_waiting(self) -> bool:
        return any(each.what for each in self._waiting)

    def on_forward(self, event: events.ForwardStarted) -> None:
        self._see_stack("evaluation", may_train=torch.is_grad_enabled())

    def on_save(self, event: events.TensorSaved) -> None:
        self._see_stack("save", may_train=False)

    def _see_stack(self, what: str, *, may_train: bool) -> None:
        """Before its first update a job has no optimizer state, and so needs less memory."""
        if self.rank.steps.done:
            own = (each for each in frames.outwards() if frames.is_user_file(frames.file_of(each)))
            self._running.update((what, each.f_code, each.f_lineno, may_train) for each in own)

    def on_update(self, event: events.Updated) -> None:
        step, last = event.step, self.rank.last_step or math.inf
        if step >= last or (not self._step and step > last - LOOKS_IN_A_ROW):
            spots = _spots_now(step)
            own = [each for each in spots if not each.place.when.is_dead]
            self._waiting, self._step = list(waiting_in(own)), step
            if step >= last:
                self.stream.emit(unrun_in(spots))
            for gauge in (gauge for each in self._waiting for gauge in each.gauges):
                self._first.setdefault(gauge.place, (step, gauge.now))

    def on_cut(self, event: events.LoopCut) -> None:
        rests = self._length.rests()
        for each in self._waiting:
            self._called.update((each.source, function) for function in each.functions)
            if rests and each.what and (key := (each.what, each.source)) not in self._judged:
                self._judged[key] = self._skipped(Unreached(*key), each, rests)
        self._waiting = []

    def _skipped(self, found: Unreached, waiting: Waiting, rests: Sequence[Rest]) -> Skipped | None:
        """A later stage gets no step, since the real job numbers its steps otherwise."""
        times = (self._steps_to(each, waiting, rests) for each in waiting.gauges)
        if not (due := [each for each in times if each is not None]):
            return None
        if min(due) < math.inf and self._step == self.rank.steps_followed:
            found = msgspec.structs.replace(found, step=self._step + math.ceil(min(due)))
        return Skipped(found, waiting.lines, waiting.functions)

    def _steps_to(self, gauge: Gauge, waiting: Waiting, rests: Sequence[Rest]) -> float | None:
        """Return None if the job ends first, and infinity if the time is not known."""
        first, count = self._first[gauge.place]
        to_go, left = (gauge.goal or 0) - gauge.now, max(each.steps for each in rests)
        if gauge.now > count:
            steps = to_go * (self._step - first) / (gauge.now - count)
            left = rests[0].steps if type(gauge.now) is Restarting and len(rests) > 1 else left
        elif len(rests) > 1 and waiting.counts_epochs:
            steps = rests[-2].steps + to_go * rests[-1].in_a_round
        else:
            return math.inf if first == self._step and to_go <= left else None
        return steps if steps <= left else None

    def report(self) -> Skips:
        seen = {(what, frames.source_name(e.co_filename, n)) for what, e, n, _ in self._running}
        seen |= {(what, function_of(e)) for what, e, _, may_train in self._running if not may_train}
        return Skips(list(filter(None, self._judged.values())), seen, self._called)


def _spots_now(step: int) -> list[Spot]:
    """Only a trainer calls hooks, and looking for those takes time."""
    objects = () if running_trainer() is None else own_objects(is_read_class)
    return all_spots(objects, step)
