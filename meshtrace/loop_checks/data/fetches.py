"""Notes which samples each DataLoader fetches, which random augmentation hides in a batch."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, is_plain, local_part, tree_leaves
from meshtrace._torch.generators import host_generators
from meshtrace._torch.loaders import (
    LoaderIterator,
    batches_given,
    dataset_of,
    fetcher_of,
    sampler_of,
)
from meshtrace._torch.patching import together
from meshtrace.capture.events import TrainingStarted
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.loop_checks.data.batches import Fetch, Fetched
from meshtrace.loop_checks.data.looks import Look
from meshtrace.loop_checks.data.samplers import goes_by_the_epoch, is_indexed
from meshtrace.machine.tensors.loaders import Worker
from meshtrace.tracing.rank import Rank, RankObserver

_MAX_LOOKS = 8
#: How far a helper thread may be ahead of the loop, in batches.
_MAX_AHEAD = 4096
Method = Callable[[Any], Any]


@dataclass
class _Choice:
    """What a sampler has just given."""

    indices: object
    is_by_rule: bool
    is_drawn: bool


class Fetches(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank, *, is_for_a_resume: bool) -> None:
        """For a resume it watches all steps, and streams too. Otherwise only the traced steps."""
        super().__init__(rank)
        self._is_for_a_resume = is_for_a_resume
        #: Each loader's last fetch before the step that is running, and since that began.
        self.before_step: Fetched = {}
        self._since: dict[int, Fetch] = {}
        #: What helper threads have fetched, with its keys. A step's is found by its values.
        self._ahead = deque[tuple[int, Fetch]](maxlen=_MAX_AHEAD)
        self._choices = WeakKeyDictionary[LoaderIterator, _Choice]()
        #: By their ids: the data sets that were last used, held so that no id is used again.
        self._looks: dict[int, tuple[object, Look]] = {}
        #: By their keys: the streams that the main thread reads, each with its sampler's gift.
        self.streams: dict[int, tuple[Any, object]] = {}
        #: How many fetches have drawn in a worker, and whether any has on a helper thread.
        self.worker_draws, self.has_drawn_ahead = 0, False
        #: Tells whether a default generator has been used since the last update.
        self.has_drawn: Callable[[], bool] = lambda: True

    def installed(self) -> AbstractContextManager[object]:
        return together(
            patches.FETCHES.applied_at("_next_index", self._choosing),
            patches.FETCHES.applied_at("_next_data", self._fetching),
        )

    def on_training(self, event: TrainingStarted) -> None:
        fetched, self._since = self._since, {}
        if self._ahead and self._is_watching:
            given = set(self.digests_of([local_part(each) for each in event.batch])) - {None}
            found = [each for each in list(self._ahead) if not given.isdisjoint(each[1].parts[:1])]
            if len({each.samples for _, each in found}) == 1:
                fetched.update(found[-1:])
        self.before_step = fetched

    @property
    def _is_watching(self) -> bool:
        return self.is_listening and (self._is_for_a_resume or not self.stream.is_later)

    def _choosing(self, original: Method) -> Method:
        def _next_index(iterator: LoaderIterator) -> object:
            if not self._is_watching:
                return original(iterator)
            states, indices = host_generators(), original(iterator)
            self._see_choice(iterator, indices, has_drawn=states != host_generators())
            return indices

        return _next_index

    @disable_dynamo
    def _see_choice(self, iterator: LoaderIterator, indices: object, *, has_drawn: bool) -> None:
        last = self._choices.get(iterator) if batches_given(iterator) else None
        if last:
            is_by_rule = last.is_by_rule
        else:
            is_settled = self.rank.steps.is_on_main_thread() and not self.has_drawn()
            is_by_rule = is_settled or goes_by_the_epoch(sampler_of(iterator))
        is_drawn = has_drawn and last is not None
        self._choices[iterator] = _Choice(indices, is_by_rule and not has_drawn, is_drawn)

    def _fetching(self, original: Method) -> Method:
        def _next_data(iterator: LoaderIterator) -> object:
            if not self._is_watching:
                return original(iterator)
            is_ahead = not self.rank.steps.is_on_main_thread()
            states, batch = is_ahead and host_generators(), original(iterator)
            is_a_workers = type(worker := fetcher_of(iterator)) is Worker and worker.has_drawn
            self.worker_draws += is_a_workers
            if is_ahead:
                has_drawn = type(worker) is not Worker and states != host_generators()
                self.has_drawn_ahead |= is_a_workers or has_drawn
            self._note(iterator, batch, is_ahead=is_ahead, is_a_workers=is_a_workers)
            return batch

        return _next_data

    @disable_dynamo
    def _note(
        self, iterator: LoaderIterator, batch: object, *, is_ahead: bool, is_a_workers: bool
    ) -> None:
        dataset, choice = dataset_of(iterator), self._choices.get(iterator)
        is_a_stream = isinstance(dataset, IterableDataset)
        if choice is None or (is_a_stream and not self._is_for_a_resume):
            return
        indices = choice.indices if type(choice.indices) is list else [choice.indices]
        if is_a_stream:  # Its attributes move on with it.
            key, samples, has_a_table = hash(type(dataset).__name__), None, False
        elif indices and all(type(each) is int for each in indices) and is_indexed(dataset):
            look = self._look_of(dataset)
            key = hash((look.hash, type(sampler_of(iterator)).__name__))
            samples, has_a_table = hash(tuple(indices)), look.has_a_table
        else:
            return
        needs_values = is_a_stream or is_ahead or not self._is_for_a_resume
        fetch = Fetch(
            samples,
            len(indices),
            place=batches_given(iterator),
            is_by_rule=choice.is_by_rule and not is_a_stream,
            is_drawn=choice.is_drawn,
            is_a_workers=is_a_workers,
            has_a_table=has_a_table,
            parts=self.digests_of(batch) if needs_values else (),
        )
        if is_ahead:
            self._ahead.append((key, fetch))
            return
        self._since[key] = fetch
        if is_a_stream:
            self.streams[key] = (fetcher_of(iterator), choice.indices)

    def digests_of(self, batch: object) -> Sequence[int | None]:
        """Return a hash of each tensor in a batch, or None for one without true values."""
        parts = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        tensors = (each for each in parts if isinstance(each, torch.Tensor) and is_plain(each))
        return [None if self.stream.is_made_up(e) else digest_of_values(e) for e in tensors]

    def _look_of(self, dataset: object) -> Look:
        looks = self._looks
        if id(dataset) not in looks:
            looks = dict(list(looks.items())[-_MAX_LOOKS:])
            looks[id(dataset)] = (dataset, Look(dataset))
            self._looks = looks
        return looks[id(dataset)][1]
