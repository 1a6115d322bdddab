"""Notes which samples each DataLoader fetches, which random augmentation hides in a batch."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, fake_mode_is_on, is_plain, local_part
from meshtrace._torch.generators import host_generators
from meshtrace._torch.loaders import (
    LoaderIterator,
    batches_given,
    dataset_of,
    fetcher_of,
    sampler_of,
)
from meshtrace._torch.modes import operands
from meshtrace._torch.patching import together
from meshtrace.capture.events import OpRan, TrainingStarted
from meshtrace.loop_checks.data import digests
from meshtrace.loop_checks.data.ahead import Ahead
from meshtrace.loop_checks.data.batches import Fetch, Fetched
from meshtrace.loop_checks.data.duplicates import Duplicates
from meshtrace.loop_checks.data.looks import Look
from meshtrace.loop_checks.data.samplers import asks_for_its_rank, goes_by_the_epoch, is_indexed
from meshtrace.machine.tensors.loaders import Workers
from meshtrace.tracing.rank import Rank, RankObserver

_MAX_LOOKS = 8
Method = Callable[..., Any]


@dataclass
class Reading:
    """One iterator of a DataLoader."""

    fetcher: Any
    #: What its sampler gave last. For a stream that is a None for each sample.
    indices: object = None
    is_by_rule: bool = False
    is_drawn: bool = False
    #: Whether its data set has used a default generator.
    has_drawn: bool = False
    #: It is held during a fetch.
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock)


class Fetches(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank, *, is_for_a_resume: bool) -> None:
        """For a resume it watches all steps. Otherwise it watches only the traced ones."""
        super().__init__(rank)
        self._is_for_a_resume = is_for_a_resume
        self.digest = partial(digests.true_digest, self.stream.is_made_up)
        #: Each loader's last fetch before the step that is running, and since that began.
        self.before_step: Fetched = {}
        self._since, self._ahead = dict[int, Fetch](), Ahead(self.digest)
        self.duplicates = Duplicates()
        self._readings = WeakKeyDictionary[LoaderIterator, Reading]()
        #: For each thread: a hash of a stream's last sample, before it was collated.
        self._raw = threading.local()
        #: By their ids: the data sets that were last used, held so that no id is used again.
        self._looks: dict[int, tuple[object, Look]] = {}
        #: Under a resume: the last reading of each stream, by its key.
        self.streams: dict[int, Reading] = {}
        #: The kinds of sampler and of stream that have drawn from a default generator.
        self.drawing = set[type]()
        #: How many fetches have drawn in a worker, and whether any has on a helper thread.
        self.worker_draws, self.has_drawn_ahead = 0, False
        #: Tells whether a default generator has been used since the last update.
        self.has_drawn: Callable[[], bool] = lambda: True

    def installed(self) -> AbstractContextManager[object]:
        return together(
            patches.FETCHES.applied_at("_next_index", self._choosing),
            patches.FETCHES.applied_at("_next_data", self._fetching),
            patches.FETCHES.applied_at("fetch", self._collating),
        )

    def on_op(self, event: OpRan) -> None:
        if self._ahead and not fake_mode_is_on():
            self._see_uses(operands(event.args, event.kwargs))

    def on_training(self, event: TrainingStarted) -> None:
        self._see_uses(map(local_part, event.batch) if self._ahead else ())
        self.before_step, self._since = self._since, {}

    def _see_uses(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(is_plain, tensors) if self._is_watching else ():
            self._since |= self._ahead.take(tensor)

    @property
    def _is_watching(self) -> bool:
        return self.is_listening and (self._is_for_a_resume or not self.stream.is_later)

    def _choosing(self, original: Method) -> Method:
        def _next_index(iterator: LoaderIterator) -> object:
            if not (self._is_watching and (reading := self._readings.get(iterator))):
                return original(iterator)
            states, reading.indices = host_generators(), original(iterator)
            self._see_choice(iterator, reading, has_drawn=states != host_generators())
            return reading.indices

        return _next_index

    @disable_dynamo
    def _see_choice(self, iterator: LoaderIterator, reading: Reading, *, has_drawn: bool) -> None:
        sampler, is_first = sampler_of(iterator), not batches_given(iterator)
        if is_first:
            is_settled = self.rank.steps.is_on_main_thread() and not self.has_drawn()
            reading.is_by_rule = is_settled or goes_by_the_epoch(sampler)
        if has_drawn:
            self.drawing.add(type(sampler))
        reading.is_by_rule &= type(sampler) not in self.drawing
        reading.is_drawn = has_drawn and not is_first

    def _collating(self, original: Method) -> Method:
        def fetch(fetcher: Any, indices: object) -> object:
            if not self.is_listening:
                return original(fetcher, indices)
            collate = fetcher.collate_fn

            def collate_fn(data: Any) -> object:
                self._see_sample(data[0] if fetcher.auto_collation else data)
                return collate(data)

            fetcher.collate_fn = collate_fn
            try:
                return original(fetcher, indices)
            finally:
                fetcher.collate_fn = collate

        return fetch

    @disable_dynamo
    def _see_sample(self, sample: object) -> None:
        self._raw.digest = digests.digest_of_sample(sample, self.digest)

    def _fetching(self, original: Method) -> Method:
        def _next_data(iterator: LoaderIterator) -> object:
            if self._is_watching:
                reading = self._readings.setdefault(iterator, Reading(fetcher_of(iterator)))
                with reading.lock:
                    states, batch = host_generators(), original(iterator)
                self._see_batch(iterator, reading, batch, has_drawn=states != host_generators())
            else:
                batch = original(iterator)
            workers = fetcher_of(iterator)
            if type(workers) is Workers and self.is_listening and self.duplicates.wants(workers):
                self.duplicates.see(workers, self._telling_parts(batch))
            return batch

        return _next_data

    @disable_dynamo
    def _telling_parts(self, batch: object) -> list[int | None]:
        """Return the hashes of a stream's batch that show two streams to be the same, if equal."""
        tensors = digests.tensors_of(batch)
        parts = (None if digests.is_counted_off(each) else self.digest(each) for each in tensors)
        return [getattr(self._raw, "digest", None), *parts]

    @disable_dynamo
    def _see_batch(
        self, iterator: LoaderIterator, reading: Reading, batch: object, *, has_drawn: bool
    ) -> None:
        dataset, is_ahead = dataset_of(iterator), not self.rank.steps.is_on_main_thread()
        if has_workers := type(reading.fetcher) is Workers:
            has_drawn = reading.fetcher.last.has_drawn
            self.worker_draws += has_drawn
        reading.has_drawn |= has_drawn
        self.has_drawn_ahead |= has_drawn and is_ahead
        indices = reading.indices if type(reading.indices) is list else [reading.indices]
        tensors, samples, has_a_table = digests.tensors_of(batch), None, False
        if isinstance(dataset, IterableDataset):
            key, parts = self._of_stream(dataset, reading, batch)
        elif indices and all(type(each) is int for each in indices) and is_indexed(dataset):
            look = self._look_of(dataset)
            key = hash((look.hash, type(sampler_of(iterator)).__name__))
            samples, has_a_table = hash(tuple(indices)), look.has_a_table
            parts = [] if self._is_for_a_resume else list(map(self.digest, tensors))
        else:
            return
        fetch = Fetch(
            samples,
            len(indices),
            place=batches_given(iterator),
            is_by_rule=reading.is_by_rule and samples is not None,
            is_drawn=reading.is_drawn,
            has_workers=has_workers,
            has_a_table=has_a_table,
            parts=parts,
        )
        if is_ahead:
            self._ahead.add(key, fetch, tensors)
        else:
            self._since[key] = fetch

    def _of_stream(
        self, dataset: object, reading: Reading, batch: object
    ) -> tuple[int, list[int | None]]:
        """Return a stream's key, and the hashes by which its samples are known."""
        if not self._is_for_a_resume:
            parts = [] if asks_for_its_rank(dataset) else self._telling_parts(batch)
            return self._look_of(dataset).hash, parts
        if reading.has_drawn:
            self.drawing.add(type(dataset))
        # Its attributes are those of its place, which is what a restart may have wrong.
        self.streams[key := hash(type(dataset).__name__)] = reading
        raw = getattr(self._raw, "digest", None)
        return key, [raw, *map(self.digest, digests.tensors_of(batch))]

    def _look_of(self, dataset: object) -> Look:
        looks = self._looks
        if id(dataset) not in looks:
            looks = dict(list(looks.items())[-_MAX_LOOKS:])
            looks[id(dataset)] = (dataset, Look(dataset))
            self._looks = looks
        return looks[id(dataset)][1]
