"""Notes which samples each DataLoader fetches, which random augmentation hides in a batch."""

import itertools
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, fake_mode_is_on, is_plain, local_part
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
from meshtrace.loop_checks.data.batches import Fetch, Fetched, Parts
from meshtrace.loop_checks.data.duplicates import Duplicates
from meshtrace.loop_checks.data.looks import Looks
from meshtrace.loop_checks.data.prefetched import Ahead
from meshtrace.loop_checks.data.samplers import asks_for_its_rank, is_indexed
from meshtrace.machine.tensors.loaders import Workers, running_worker
from meshtrace.tracing.rank import Rank, RankObserver

Method = Callable[..., Any]


class Fetches(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.digest = partial(digests.true_digest, self.stream.is_made_up)
        #: Each loader's last fetch before the step that is running, and since that began.
        self.before_step: Fetched = {}
        self._since, self._ahead = dict[int, Fetch](), Ahead(self.digest)
        self.duplicates, self._looks = Duplicates(), Looks()
        #: How often any loader has begun an epoch.
        self.epochs = 0
        #: After the traced steps, fetches are noted only while this is set.
        self.are_wanted = False
        #: It gets the key of each loader that the main thread fetches from, and the fetch.
        self.on_fetch: Callable[[int, Fetch], None] = lambda key, fetch: None
        #: What each sampler gave last. For a stream that is a None for each sample.
        self._indices = WeakKeyDictionary[LoaderIterator, object]()
        #: For each thread: a hash of a stream's last sample, before it was collated.
        self._raw = threading.local()

    def installed(self) -> AbstractContextManager[object]:
        def calling(call: Method, original: Method) -> Method:
            return lambda *args: call(original, *args) if self.is_listening else original(*args)

        return together(
            patches.FETCHES.applied_at("_next_index", partial(calling, self._choose)),
            patches.FETCHES.applied_at("_next_data", partial(calling, self._fetch)),
            patches.FETCHES.applied_at("fetch", partial(calling, self._collate)),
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
        return self.are_wanted or not self.stream.is_later

    def _choose(self, original: Method, iterator: LoaderIterator) -> object:
        indices = self._indices[iterator] = original(iterator)
        return indices

    def _collate(self, original: Method, fetcher: Any, indices: object) -> object:
        collate = fetcher.collate_fn

        def collate_fn(data: Any) -> object:
            self._see_samples(data if fetcher.auto_collation else [data])
            return collate(data)

        fetcher.collate_fn = collate_fn
        try:
            return original(fetcher, indices)
        finally:
            fetcher.collate_fn = collate

    @disable_dynamo
    def _see_samples(self, samples: list[object]) -> None:
        hashes = (digests.digest_of_sample(each, self.digest) for each in samples)
        self._raw.digest = next(hashes)
        if worker := running_worker():
            self.duplicates.see_samples(worker, itertools.chain([self._raw.digest], hashes))

    def _fetch(self, original: Method, iterator: LoaderIterator) -> object:
        try:
            batch = original(iterator)
        except StopIteration:
            if type(workers := fetcher_of(iterator)) is Workers:
                self.duplicates.see_end(workers)
            raise
        self._see_batch(iterator, batch)
        return batch

    @disable_dynamo
    def _see_batch(self, iterator: LoaderIterator, batch: object) -> None:
        self.epochs += not batches_given(iterator)
        workers = fetcher_of(iterator)
        if type(workers) is Workers and self.duplicates.wants_a_batch(workers):
            self.duplicates.see_batch(workers, self._parts_of_stream(batch))
        if not (self._is_watching and (found := self._describe(iterator, batch))):
            return
        if self.rank.steps.is_on_main_thread():
            self._since |= [found]
            self.on_fetch(*found)
        else:
            self._ahead.add(*found, digests.tensors_of(batch))

    def _describe(self, iterator: LoaderIterator, batch: object) -> tuple[int, Fetch] | None:
        """Return the loader's key and its fetch, unless its indices say nothing of the samples."""
        dataset, given = dataset_of(iterator), self._indices.get(iterator)
        indices = given if type(given) is list else [given]
        fetch = Fetch(None, len(indices), batches_given(iterator), ())
        if isinstance(dataset, IterableDataset):
            return self._key_of_stream(iterator), fetch._replace(
                parts=self._parts_of_stream(batch), knows_its_rank=asks_for_its_rank(type(dataset))
            )
        if not (indices and all(type(each) is int for each in indices) and is_indexed(dataset)):
            return None
        look = self._looks.at_first(iterator)
        return hash((look.hash, type(sampler_of(iterator)).__name__)), fetch._replace(
            samples=hash(tuple(indices)),
            parts=self._parts_of(batch),
            has_a_table=look.has_a_table,
            contents=self._looks.contents(iterator),
        )

    def _parts_of(self, batch: object) -> Parts:
        return list(map(self.digest, digests.tensors_of(batch)))

    def _key_of_stream(self, iterator: LoaderIterator) -> int:
        return self._looks.at_first(iterator).hash

    def _parts_of_stream(self, batch: object) -> Parts:
        """Return the hashes that show two streams to be the same, if one of them is equal."""
        tensors = digests.tensors_of(batch)
        parts = (
            self.digest(each) if digests.is_telling(each, tensors) else None for each in tensors
        )
        return [getattr(self._raw, "digest", None), *parts]
