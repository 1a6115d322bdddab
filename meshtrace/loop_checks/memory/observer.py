"""Counts, at each update, the live tensors that each line has made."""

import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from meshtrace._torch import frames
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import fake_mode_is_on, is_plain, local_part, storage_number
from meshtrace.capture import events
from meshtrace.capture.variables import own_objects
from meshtrace.loop_checks.ahead.ends import EpochEnd
from meshtrace.loop_checks.ahead.observer import LoopLength
from meshtrace.loop_checks.ahead.sources import files_of_the_loop, is_read_class
from meshtrace.loop_checks.ahead.spots import spots_ahead
from meshtrace.loop_checks.memory.caps import Look
from meshtrace.loop_checks.memory.changes import changes_to
from meshtrace.loop_checks.memory.check import Pile, Piles
from meshtrace.loop_checks.memory.graphs import KeptGraphs
from meshtrace.loop_checks.memory.holders import named_holders, unnamed_holder
from meshtrace.loop_checks.memory.keys import possible_keys
from meshtrace.loop_checks.memory.rises import LEAST_GROWTH, Rise, full_size, growth
from meshtrace.loop_checks.memory.stretches import LaterStages
from meshtrace.tracing.rank import Rank, RankObserver

#: Smaller tensors are not counted.
_LEAST_BYTES = 1 << 10
#: Indices that are spread so thinly come in no order, and the largest is near the last of all.
_SPARSE = 2
#: After so many rises the garbage is collected, in case that is all that piles up, and the
#: variables that hold the tensors are sought.
_DOUBTED_AT = (2, 3, 8, 64, 512)


@dataclass(slots=True, eq=False)
class _Line:
    bytes: int = 0
    count: int = 0
    rises: list[Rise] = field(default_factory=list)
    has_fallen: bool = False
    #: By their names, the variables that hold its tensors: at the last look, and at the one before.
    looks: dict[str, Look] = field(default_factory=dict)
    earlier: dict[str, Look] | None = None

    @property
    def gain(self) -> int:
        return self.bytes - (self.rises[-1].bytes if self.rises else 0)

    def sample(self, step: int, *, may_dip: bool, has_a_new_model: bool) -> None:
        """What rises only with each new model, as an ensemble's weights do, is no leak."""
        is_sudden = self.gain > 0 and bool(self.rises) and self.rises[-1].step < step - 1
        if (self.gain < 0 and may_dip) or (is_sudden and has_a_new_model):
            self.rises.clear()
        self.has_fallen |= self.gain < 0
        if self.gain and not self.has_fallen:
            self.rises.append(Rise(step, self.bytes, self.count))

    def pile(self, source: str | None, step: int, epoch: float | None) -> Pile:
        """If several variables hold the tensors, the one that keeps most of them counts."""
        piles = [Pile(source, 0 if self.has_fallen else growth(self.rises, step))]
        for name, look in self.looks.items():
            before = look.at_first() if self.earlier is None else self.earlier.get(name)
            if before and before.size < look.size:
                limit = look.limit(before)
                # If the pile has since grown far past its limit, that was misread.
                limit = limit if limit and self.bytes <= 2 * limit else None
                size, is_hidden = piles[0].bytes_a_step, not (name or look.changes)
                likely = self._as_a_cache(look, size, epoch) if size and look.is_a_cache else None
                piles.append(Pile(source, size, name, limit, look.stopped_at, is_hidden, likely))
        pile = max(piles[1:] or piles, key=lambda e: (e.limit or math.inf, not e.stopped_at))
        return pile._replace(is_copied=len({each.count for each in self.rises[-3:]}) == 1)

    def _as_a_cache(self, look: Look, bytes_a_step: int, epoch: float | None) -> float | None:
        """Return the bytes at which a cache is likely to be full, if there is any sign of that."""
        full = full_size(self.rises)
        signs = [full] if full and full < math.inf else []
        if epoch and epoch < math.inf:
            signs.append(bytes_a_step * epoch)
        if look.indices and look.indices > _SPARSE * look.size:
            signs.append(look.bytes * look.indices / look.size)
        # Keys that have not come again may still do so in an epoch whose length is not known.
        return min(signs, default=None if epoch or look.indices else full)


class LiveTensors(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._device = "cuda" if rank.plan.machine.has_gpus else "cpu"
        self._lines: dict[str | None, _Line] = defaultdict(_Line)
        self._live: dict[int, tuple[weakref.ref[torch.UntypedStorage], _Line]] = {}
        self._step, self._graphs = 0, KeptGraphs()
        #: How many modules have been called, and the last step that has added one.
        self._named = (0, 0)
        self._epoch_end = EpochEnd()
        #: The lines that were still leaking when the loop was cut short.
        self._leaking, self._later_stages = list[_Line](), LaterStages()
        self._is_own: Callable[[str], bool] = frames.is_own_file
        #: The first and the last of the latest steps in a row with a replayed backward. Its
        #: gradients are not counted, so a line's tensors may dip in the first.
        self._replays = (0, -1)

    def around_script(self) -> AbstractContextManager[object]:
        """The length's observer is made after this one, whose samples tell if it is needed."""
        self._length = self.rank.capture.observer(LoopLength).wanted_if(self._leaks)
        return nullcontext()

    def on_training(self, event: events.TrainingStarted) -> None:
        if not self._step:
            self._is_own = files_of_the_loop()

    def on_op(self, event: events.OpRan) -> None:
        if not (event.op.is_view or event.op._schema.is_mutable):
            self._see(tensors_in(event.result))

    def on_call(self, event: events.CallReturned) -> None:
        if event.call.op.namespace != "c10d":
            self._see(tensors_in(event.result))

    def on_node(self, event: events.NodeRan) -> None:
        if event.was_skipped and isinstance(event.value, torch.Tensor):
            self._see([event.value])

    def on_replay(self, event: events.Replayed) -> None:
        self._see(map(local_part, event.tensors))

    def on_backward(self, event: events.BackwardReplayed) -> None:
        (first, last), step = self._replays, self.rank.steps.current
        self._replays = (first if last >= step - 1 else step, step)

    def _see(self, tensors: Iterable[torch.Tensor]) -> None:
        if not (self.rank.plan.steps and self.rank.steps.current) or fake_mode_is_on():
            return
        for tensor in tensors:
            if is_plain(tensor) and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                if storage.nbytes() >= _LEAST_BYTES and storage.device.type == self._device:
                    self._count(storage)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (number := storage_number(storage)) in self._live:
            return
        line, size = self._lines[frames.own_line(self._is_own)], storage.nbytes()

        def free(_: object) -> None:
            del self._live[number]
            line.bytes, line.count = line.bytes - size, line.count - 1

        line.bytes, line.count = line.bytes + size, line.count + 1
        self._live[number] = (weakref.ref(storage, free), line)
        if line in self._leaking:
            self._later_stages.see_tensor(self.rank.steps.done + self.rank.steps.is_training)

    def on_update(self, event: events.Updated) -> None:
        if event.step <= self.rank.steps_followed:
            self._sample(event.step)
        if event.step >= (self.rank.last_step or math.inf) and (leaking := self._leaks()):
            self._see_the_end(event.step, leaking)

    def _leaks(self) -> list[_Line]:
        return [e for e in self._lines.values() if not e.has_fallen and growth(e.rises, self._step)]

    def _see_the_end(self, step: int, leaking: list[_Line]) -> None:
        gc.collect()
        self._leaking = leaking
        is_steady = all(each.rises[-1].step - each.rises[-2].step == 1 for each in leaking)
        gain = sum(growth(each.rises, self._step) for each in leaking) if is_steady else None
        self._later_stages.see_update(step, sum(each.bytes for each in leaking), gain)

    def _sample(self, step: int) -> None:
        self._step, lines = step, list(self._lines.values())
        doubted = [e for e in lines if not e.has_fallen and len(e.rises) in _DOUBTED_AT]
        if any(each.gain >= LEAST_GROWTH for each in doubted):
            gc.collect()
            self._look_at([each for each in doubted if each.gain >= LEAST_GROWTH])
        has_a_new_model = self._has_a_new_model(step)
        for line in lines:
            line.sample(step, may_dip=step == self._replays[0], has_a_new_model=has_a_new_model)

    def _has_a_new_model(self, step: int) -> bool:
        """A script that makes a module in every step makes no new model."""
        (named, since), now = self._named, self.stream.sites.named
        self._named = (now, step if now != named else since)
        return now != named and since < step - 1

    def _look_at(self, lines: Sequence[_Line]) -> None:
        if not lines:
            return
        objects = own_objects(is_read_class)
        found, spots = list(named_holders(objects)), spots_ahead(objects, self._step)
        self._epoch_end.look(spots, self._step)
        self._length.look(self._step, is_cut=False)
        for line in lines:
            storages = {number for number, (_, each) in list(self._live.items()) if each is line}
            # A tensor holds a pile only if that is one tensor which gets larger.
            is_one = line.count <= line.rises[-1].count
            own = [
                each
                for each in found
                if not storages.isdisjoint(each.storages)
                and (is_one or not isinstance(each.variable.value, torch.Tensor))
            ]
            if not own and not is_one and (unnamed := unnamed_holder(storages)):
                own = [unnamed]
            line.earlier = line.looks or None
            line.looks = {
                each.variable.name: Look(
                    each.size,
                    each.room,
                    changes_to(each.variable, spots),
                    line.bytes,
                    possible_keys(each.variable.value),
                )
                for each in own
            }
        if not all(line.looks for line in lines):
            self._graphs.look()

    def report(self) -> Piles:
        epoch = self._epoch_end.step if (self._epoch_end.step or 0) >= self._step else None
        piles = (line.pile(source, self._step, epoch) for source, line in self._lines.items())
        growing = sorted((p for p in piles if p.bytes_a_step), key=lambda p: -p.bytes_a_step)
        stretches = self._later_stages.stretches(self._length.stages(self._step))
        return Piles(growing, self.rank.plan.machine.gpu.memory, stretches, self._graphs.keeper)
