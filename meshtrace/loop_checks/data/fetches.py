"""Notes which samples each DataLoader fetches, which random augmentation hides in a batch."""

import dis
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.utils.data import SequentialSampler, Subset

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, is_plain, tree_leaves
from meshtrace._torch.loaders import LoaderIterator, indexed_dataset_of, sampler_of
from meshtrace._torch.patching import together
from meshtrace.capture.events import TrainingStarted
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.provenance.draws import host_generators
from meshtrace.loop_checks.data.batches import Fetch, Fetched
from meshtrace.tracing.rank import Rank, RankObserver

_MAX_LABELS = 4096
Method = Callable[[Any], Any]


class Fetches(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank, *, is_thorough: bool) -> None:
        """If it ``is_thorough``, it hashes large tensors too, and stops after the traced steps."""
        super().__init__(rank)
        self._is_thorough = is_thorough
        #: Each loader's last fetch before the step that is running, and since that began.
        self.before_step: Fetched = {}
        self._since: dict[str, Fetch] = {}
        self._indices: object = None

    def installed(self) -> AbstractContextManager[object]:
        return together(
            patches.FETCHES.applied_at("_next_index", self._choosing),
            patches.FETCHES.applied_at("_next_data", self._fetching),
        )

    def on_training(self, event: TrainingStarted) -> None:
        self.before_step, self._since = self._since, {}

    def _is_watched(self, iterator: LoaderIterator) -> bool:
        is_over = self._is_thorough and self.stream.is_later
        is_due = self.is_listening and not is_over and self.rank.steps.is_on_main_thread()
        return is_due and indexed_dataset_of(iterator) is not None

    def _choosing(self, original: Method) -> Method:
        def _next_index(iterator: LoaderIterator) -> object:
            indices = original(iterator)
            if self._is_watched(iterator):
                self._indices = indices
            return indices

        return _next_index

    def _fetching(self, original: Method) -> Method:
        def _next_data(iterator: LoaderIterator) -> object:
            if not self._is_watched(iterator):
                return original(iterator)
            states = host_generators() if self._is_thorough else None
            batch = original(iterator)
            self._note(iterator, batch, states)
            return batch

        return _next_data

    @disable_dynamo
    def _note(self, iterator: LoaderIterator, batch: object, states: dict[str, int] | None) -> None:
        dataset, sampler = indexed_dataset_of(iterator), sampler_of(iterator)
        indices = self._indices if type(self._indices) is list else [self._indices]
        length = len(dataset) if isinstance(dataset, Sized) else None
        key = f"{type(dataset).__name__} {type(sampler).__name__} {length}"
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
        if not (all(type(each) is int for each in indices) and _uses_its_index(code)):
            return
        tensors = [e for e in tree_leaves(batch) if isinstance(e, torch.Tensor) and is_plain(e)]
        tensors = [each for each in tensors if self._is_thorough or each.numel() <= _MAX_LABELS]
        self._since[key] = Fetch(
            hash(tuple(indices)),
            len(indices),
            is_by_rule=isinstance(sampler, SequentialSampler) or hasattr(sampler, "set_epoch"),
            has_drawn=states is not None and states != host_generators(),
            parts=[None if self.stream.is_made_up(e) else digest_of_values(e) for e in tensors],
        )


@cache
def _uses_its_index(code: CodeType | None) -> bool:
    """A data set may ignore the index, and draw each sample at random."""
    if code is None or code.co_argcount < 2:
        return True
    name = code.co_varnames[1]
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_" in each.opname)
    return any(each == name or (type(each) is tuple and name in each) for each in loads)
