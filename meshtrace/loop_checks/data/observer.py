"""Notes each traced step's batch, and reports all that is known of the rank's data."""

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import CAST, fake_mode_is_on, is_plain, local_part
from meshtrace.capture.events import OpRan, TrainingStarted
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.provenance.observer import Provenance
from meshtrace.loop_checks.data.batches import Batches, Fetched, Part
from meshtrace.loop_checks.data.fetches import Fetches
from meshtrace.loop_checks.data.shuffles import Shuffles
from meshtrace.tracing.rank import Rank, RankObserver

#: So many tensors that go to the GPU are noted. An evaluation at the start may take hundreds.
_MAX_MOVED = 2048


class BatchWatcher(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._provenance = rank.capture.observer(Provenance)
        self._steps: list[list[Part]] = []
        self._fetches, self._fetched = rank.capture.observer(Fetches), list[Fetched]()
        self._source: str | None = None
        self._moved = set[int | None]()

    def after_traced_steps(self) -> None:
        """It stays only to report what the observers of fetches and shuffles find later."""
        self.stop()

    def on_op(self, event: OpRan) -> None:
        if event.op is CAST and len(self._moved) < _MAX_MOVED:
            given, result = event.args[0], event.result
            assert isinstance(result, torch.Tensor)
            if is_plain(given) and given.is_cpu and not result.is_cpu and not fake_mode_is_on():
                self._moved.add(self._fetches.digest(given))

    def on_training(self, event: TrainingStarted) -> None:
        self._source = self._source or frames.own_line()
        parts = list(map(self._part, map(local_part, event.batch)))
        self._provenance.also_needed += (part.node for part in parts)
        self._steps.append(parts)
        # Ranks may all fetch the whole batch, and each take its share.
        fetched = self._fetches.before_step
        sizes = [size for each in event.batch[:1] for size in each.shape[:1]]
        is_whole = any(size % each.size == 0 for each in fetched.values() for size in sizes)
        self._fetched.append(fetched if is_whole else {})

    def _part(self, tensor: torch.Tensor) -> Part:
        is_made_up = self.stream.is_made_up(tensor)
        node = self._provenance.contents.value(tensor)
        return Part(node, None if is_made_up else digest_of_values(tensor))

    def report(self) -> Batches:
        is_made_up = self.rank.has_made_up_order
        steps, fetched = ([], []) if is_made_up else (self._steps, self._fetched)
        duplicated = None if is_made_up else self._fetches.duplicates.found
        repeated = self.rank.capture.observer(Shuffles).repeated
        moved = frozenset(filter(None, self._moved))
        return Batches(steps, fetched, moved, self._source, repeated, is_made_up, duplicated)
