"""Notes which samples each DataLoader fetches, which random augmentation hides in a batch."""

import dis
import itertools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.utils.data import SequentialSampler, Subset

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, is_plain, tree_leaves
from meshtrace._torch.loaders import LoaderIterator, indexed_dataset_of, is_at_its_start, sampler_of
from meshtrace._torch.patching import together
from meshtrace.capture.events import TrainingStarted
from meshtrace.capture.provenance.contents import digest_of_values
from meshtrace.capture.provenance.draws import host_generators
from meshtrace.loop_checks.data.batches import Fetch, Fetched
from meshtrace.loop_checks.data.looks import Look
from meshtrace.tracing.rank import Rank, RankObserver

_DRAWING = re.compile(r"shuffle|perm|rand|choice|sample$|multinomial")
_MAX_LOOKS = 8
Method = Callable[[Any], Any]


class Fetches(RankObserver):
    goes_on = True

    def __init__(self, rank: Rank, *, with_values: bool) -> None:
        """If ``with_values`` is set, it hashes the tensors too, but only in the traced steps."""
        super().__init__(rank)
        self._with_values = with_values
        #: Each loader's last fetch before the step that is running, and since that began.
        self.before_step: Fetched = {}
        self._since: dict[int, Fetch] = {}
        self._indices: object = None
        #: By their ids: the data sets that were last used, held so that no id is used again.
        self._looks: dict[int, tuple[object, Look]] = {}
        #: The kinds of sampler that have drawn from a default generator.
        self._drawing = set[type]()

    def installed(self) -> AbstractContextManager[object]:
        return together(
            patches.FETCHES.applied_at("_next_index", self._choosing),
            patches.FETCHES.applied_at("_next_data", self._fetching),
        )

    def on_training(self, event: TrainingStarted) -> None:
        self.before_step, self._since = self._since, {}

    def _is_watched(self, iterator: LoaderIterator) -> bool:
        is_over = self._with_values and self.stream.is_later
        is_due = self.is_listening and not is_over and self.rank.steps.is_on_main_thread()
        return is_due and indexed_dataset_of(iterator) is not None

    def _choosing(self, original: Method) -> Method:
        def _next_index(iterator: LoaderIterator) -> object:
            if not self._is_watched(iterator):
                return original(iterator)
            states = is_at_its_start(iterator) and host_generators()
            self._indices = indices = original(iterator)
            if states and states != host_generators():
                self._drawing.add(type(sampler_of(iterator)))
            return indices

        return _next_index

    def _fetching(self, original: Method) -> Method:
        def _next_data(iterator: LoaderIterator) -> object:
            batch = original(iterator)
            if self._is_watched(iterator):
                self._note(iterator, batch)
            return batch

        return _next_data

    @disable_dynamo
    def _note(self, iterator: LoaderIterator, batch: object) -> None:
        dataset, sampler = indexed_dataset_of(iterator), sampler_of(iterator)
        indices = self._indices if type(self._indices) is list else [self._indices]
        if not (indices and all(type(each) is int for each in indices) and _is_indexed(dataset)):
            return
        look, parts = self._look_of(dataset), tree_leaves(batch) if self._with_values else []
        tensors = (each for each in parts if isinstance(each, torch.Tensor) and is_plain(each))
        self._since[hash((look.hash, type(sampler).__name__))] = Fetch(
            hash(tuple(indices)),
            len(indices),
            is_by_rule=type(sampler) not in self._drawing and _goes_by_the_epoch(sampler),
            has_a_table=look.has_a_table,
            parts=[None if self.stream.is_made_up(e) else digest_of_values(e) for e in tensors],
        )

    def _look_of(self, dataset: object) -> Look:
        if id(dataset) not in self._looks:
            self._looks = dict(list(self._looks.items())[-_MAX_LOOKS:])
            self._looks[id(dataset)] = (dataset, Look(dataset))
        return self._looks[id(dataset)][1]


def _code_of(value: object, method: str) -> CodeType | None:
    return getattr(getattr(type(value), method, None), "__code__", None)


def _goes_by_the_epoch(sampler: object) -> bool:
    code = _code_of(sampler, "set_epoch")
    only_sets_it = code is not None and not any(map(_DRAWING.search, code.co_names))
    return only_sets_it or isinstance(sampler, SequentialSampler)


def _is_indexed(dataset: object) -> bool:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return _uses_its_index(_code_of(dataset, "__getitem__"))


@cache
def _uses_its_index(code: CodeType | None) -> bool:
    """A data set may ignore the index, or overwrite it, and draw each sample at random."""
    if code is None or code.co_argcount < 2:
        return True
    name = code.co_varnames[1]
    uses = (each for each in dis.get_instructions(code) if each.opname != "MAKE_CELL")
    own = (e for e in uses if e.argval == name or (type(e.argval) is tuple and name in e.argval))
    return any("LOAD" in each.opname for each in itertools.islice(own, 1))
