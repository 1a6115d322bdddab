"""Notes each traced step's batch, and each shuffle of the data."""

import sys
from collections.abc import Hashable

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import default_generator, fake_mode_is_on, local_part
from meshtrace._torch.generators import fingerprint
from meshtrace.capture.events import OpRan, TrainingStarted, Updated
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.loop_checks.data.batches import Batches, Fetched, Part, Shuffle
from meshtrace.loop_checks.data.cycles import Epoch
from meshtrace.loop_checks.data.fetches import Fetches
from meshtrace.machine.tensors.loaders import running_worker
from meshtrace.tracing.rank import Rank, RankObserver

_SHUFFLE = torch.ops.aten.randperm


class BatchWatcher(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._provenance = rank.capture.observer(Provenance)
        self._steps: list[list[Part]] = []
        self._fetches, self._fetched = rank.capture.observer(Fetches), list[Fetched]()
        self._source: str | None = None
        #: The shuffles since the last forward, and the last that led to a step, by line and size.
        self._fresh: dict[Hashable, tuple[int, int, Shuffle]] = {}
        self._last: dict[Hashable, tuple[int, int]] = {}
        self._usual_forwards = sys.maxsize
        self._repeated: Shuffle | None = None
        self._suspected: Shuffle | None = None
        self._modules = 0
        self._by_loaders: set[Hashable] = set()
        self._epoch: Epoch | None = None

    def on_op(self, event: OpRan) -> None:
        steps = self.rank.steps
        if event.op.overloadpacket is not _SHUFFLE or steps.is_training or fake_mode_is_on():
            return
        if (worker := running_worker()) and worker.info.id:
            return  # Each worker may make the same order, and take its share.
        assert isinstance(event.result, torch.Tensor)
        generator = event.kwargs.get("generator") or default_generator(event.result.device)
        is_a_samplers = any(map(frames.DISTRIBUTED_SAMPLER.runs, frames.outwards()))
        is_persistent = worker is not None and worker.is_persistent
        shuffle = Shuffle(frames.own_line(), 0, is_a_samplers, is_persistent)
        key = (shuffle.source, event.args[0])
        self._fresh[key] = (fingerprint(generator), steps.forwards, shuffle)
        if frames.is_loading():
            self._by_loaders.add(key)

    def on_training(self, event: TrainingStarted) -> None:
        self._see_shuffles(event.forwards_before)
        if self._epoch and event.batch and not (self._epoch.is_in_doubt or self._repeated):
            self._look_for_a_cycle(self._epoch, local_part(event.batch[0]))
        if not self.stream.is_later:
            self._source = self._source or frames.own_line()
            parts = list(map(self._part, map(local_part, event.batch)))
            self._provenance.also_needed += (part.node for part in parts)
            self._steps.append(parts)
            # Ranks may all fetch the whole batch, and each take its share.
            fetched = self._fetches.before_step
            sizes = [size for each in event.batch[:1] for size in each.shape[:1]]
            is_whole = any(size % each.size == 0 for each in fetched.values() for size in sizes)
            self._fetched.append(fetched if is_whole else {})

    def on_update(self, event: Updated) -> None:
        """A new model may start on the same order, as in cross-validation."""
        before, self._modules = self._modules, len(self.stream.sites.names)
        if before == self._modules:
            self._repeated = self._repeated or self._suspected
        self._suspected = None

    def _look_for_a_cycle(self, epoch: Epoch, batch: torch.Tensor) -> None:
        if epoch.is_repeated_by(None if self.stream.is_made_up(batch) else digest_of_values(batch)):
            self._repeated = epoch.shuffle._replace(is_cached=True)

    def _part(self, tensor: torch.Tensor) -> Part:
        is_made_up = self.stream.is_made_up(tensor)
        node = self._provenance.contents.value(tensor)
        return Part(node, None if is_made_up else digest_of_values(tensor))

    def _see_shuffles(self, forwards: int) -> None:
        """A shuffle that an evaluation follows is that of the evaluation's data."""
        steps = self.rank.steps
        self._usual_forwards = min(self._usual_forwards, forwards)
        for key, (state, before, shuffle) in self._fresh.items():
            if steps.forwards - before > self._usual_forwards + 1:
                continue
            last_state, first = self._last.get(key, (None, 0))
            if state == last_state and not self._repeated:
                self._suspected = shuffle._replace(first=first)
            self._last[key] = (state, steps.current)
            if key in self._by_loaders:
                self._epoch = Epoch(shuffle._replace(first=steps.current))
        self._fresh.clear()

    def report(self) -> Batches:
        is_made_up = self.rank.has_made_up_order
        steps, fetched = ([], []) if is_made_up else (self._steps, self._fetched)
        duplicated = None if is_made_up else self._fetches.duplicates.found
        return Batches(steps, fetched, self._source, self._repeated, is_made_up, duplicated)
