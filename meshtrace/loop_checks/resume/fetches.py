"""Notes every fetch of a DataLoader, and whether random numbers have gone into it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch.utils.data import IterableDataset

from meshtrace._torch.dispatch import disable_dynamo
from meshtrace._torch.generators import host_generators
from meshtrace._torch.loaders import (
    LoaderIterator,
    batches_given,
    dataset_of,
    fetcher_of,
    sampler_of,
    skip_indices,
)
from meshtrace.capture.events import TrainingStarted
from meshtrace.loop_checks.data.batches import Fetch, Parts
from meshtrace.loop_checks.data.digests import is_uniform, tensors_of
from meshtrace.loop_checks.data.fetches import Fetches, Method
from meshtrace.loop_checks.data.samplers import goes_by_the_epoch
from meshtrace.machine.tensors.loaders import Workers
from meshtrace.tracing.rank import Rank


@dataclass
class Reading:
    """One iterator of a DataLoader."""

    fetcher: Any
    #: What its fetcher was given last.
    indices: object = None
    is_by_rule: bool = False
    is_drawn: bool = False
    #: Whether its data set has used a default generator.
    has_drawn: bool = False
    #: It is held during a fetch.
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock)
    #: Whether a fetch of meshtrace's own has never returned, so that the script's cannot either.
    is_stuck: bool = False


class AllFetches(Fetches):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.are_wanted = True
        self._readings = WeakKeyDictionary[LoaderIterator, Reading]()
        #: By their keys: the streams that were last read before a step, and those read since.
        self.streams, self._latest = dict[int, Reading](), dict[int, Reading]()
        #: The kinds of sampler and of stream that have drawn from a default generator.
        self.drawing = set[type]()
        #: How many fetches have drawn in a worker, and whether any has on a helper thread.
        self.worker_draws, self.has_drawn_ahead = 0, False
        #: Tells whether a default generator has been used since the last update.
        self.has_drawn: Callable[[], bool] = lambda: True
        #: The latest iterator of each loader, by its key.
        self.iterators = WeakValueDictionary[int, LoaderIterator]()

    def since_the_step(self) -> list[LoaderIterator]:
        """Return the iterators of the loaders that have been read since the step began, and not
        for it.
        """
        keys = self._since.keys() - self.before_step.keys()
        return [each for key, each in self.iterators.items() if key in keys]

    def skip(self, iterator: LoaderIterator) -> None:
        """Leave out a batch. Only a stream has to make it."""
        with (reading := self._readings[iterator]).lock:
            indices = skip_indices(iterator)
            if isinstance(dataset_of(iterator), IterableDataset):
                reading.fetcher.fetch(indices)

    def on_training(self, event: TrainingStarted) -> None:
        super().on_training(event)
        self.streams |= self._latest

    def _choose(self, original: Method, iterator: LoaderIterator) -> object:
        states, indices = host_generators(), super()._choose(original, iterator)
        if reading := self._readings.get(iterator):
            reading.indices = indices
            self._see_choice(iterator, reading, has_drawn=states != host_generators())
        return indices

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

    def _fetch(self, original: Method, iterator: LoaderIterator) -> object:
        return super()._fetch(partial(self._noting_draws, original), iterator)

    def _noting_draws(self, original: Method, iterator: LoaderIterator) -> object:
        reading = self._readings.setdefault(iterator, Reading(fetcher_of(iterator)))
        if reading.is_stuck:
            self.rank.stop()
        with reading.lock:
            states, batch = host_generators(), original(iterator)
        has_drawn = states != host_generators()
        if type(reading.fetcher) is Workers:
            has_drawn = reading.fetcher.last.has_drawn
            self.worker_draws += has_drawn
        reading.has_drawn |= has_drawn
        self.has_drawn_ahead |= has_drawn and not self.rank.steps.is_on_main_thread()
        return batch

    def _describe(self, iterator: LoaderIterator, batch: object) -> tuple[int, Fetch] | None:
        if not (found := super()._describe(iterator, batch)):
            return None
        (key, fetch), reading = found, self._readings[iterator]
        self.iterators[key] = iterator
        if fetch.samples is None:
            self._latest[key] = reading
            if reading.has_drawn:
                self.drawing.add(type(dataset_of(iterator)))
        return key, fetch._replace(
            is_by_rule=reading.is_by_rule and fetch.samples is not None,
            is_drawn=reading.is_drawn,
            has_workers=type(reading.fetcher) is Workers,
        )

    def _parts_of(self, batch: object) -> Parts:
        """The indices tell enough, since both runs have the same data set."""
        return ()

    def _key_of_stream(self, iterator: LoaderIterator) -> int:
        """Its attributes are those of its place, which is what a restart may have wrong."""
        return hash(type(dataset_of(iterator)).__name__)

    def _parts_of_stream(self, batch: object) -> Parts:
        """Between two runs of one rank, even labels that follow a pattern tell the place."""
        parts = (None if is_uniform(each) else self.digest(each) for each in tensors_of(batch))
        return [getattr(self._raw, "digest", None), *parts]
