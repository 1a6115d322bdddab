"""DataLoaders without their worker processes, since no mode would see what these do.

The rank fetches as each worker would: with that one's random state, and from its copy of a stream.
"""

import copy
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

from meshtrace._torch import frames, patches
from meshtrace._torch.generators import GENERATORS, RandomState, host_generators
from meshtrace._torch.loaders import numpy_seed_for, with_own_fetcher
from meshtrace._torch.patching import together
from meshtrace.machine.tensors.pausing import main_thread_paused

_CONTAINERS = (list, dict, set, deque)
#: A larger array is the data, and no order or position.
_MAX_COPIED = 1 << 24
_current = threading.local()


class Worker:
    def __init__(self, loader: DataLoader[Any], seed: int, number: int, count: int) -> None:
        dataset = _as_after_a_fork(loader.dataset, {})
        self.info = SimpleNamespace(
            id=number, num_workers=count, seed=seed + number, dataset=dataset
        )
        self.random_state, self.is_persistent = RandomState.now(), loader.persistent_workers
        #: Whether its last fetch has used a default generator.
        self.has_drawn = False
        #: Whether the script may have shared out the data by its number.
        self.is_known = loader.worker_init_fn is not None
        self._fetcher: Any = None
        with self._running():
            random.seed(self.info.seed)
            torch.default_generator.manual_seed(self.info.seed)
            numpy.random.seed(numpy_seed_for(seed, number))
            if loader.worker_init_fn is not None:
                loader.worker_init_fn(number)

    def begin_an_epoch(self, make_fetcher: Callable[[Any], Any]) -> None:
        with self._running():
            self._fetcher = make_fetcher(self.info.dataset)

    def fetch(self, indices: object) -> object:
        with self._running():
            before = host_generators()
            batch = self._fetcher.fetch(indices)
            self.has_drawn = host_generators() != before
        return batch

    @contextmanager
    def _running(self) -> Iterator[None]:
        with main_thread_paused():
            ranks, outer = RandomState.now(), running_worker()
            self.random_state.restore()
            _current.worker = self
            try:
                yield
            finally:
                self.random_state, _current.worker = RandomState.now(), outer
                ranks.restore()


class Workers:
    """They take turns. Only for a stream does it matter which one fetches, so else one does all."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        count = loader.num_workers if _can_be_copied(loader.dataset) else 1
        self._all = [Worker(loader, seed, number, count) for number in range(count)]
        #: Those that have batches left. The one that has given the last comes last.
        self._active = deque(self._all)

    @property
    def last(self) -> Worker:
        return self._active[-1]

    def begin_an_epoch(self, make_fetcher: Callable[[Any], Any]) -> "Workers":
        self._active = deque(self._all)
        for each in self._all:
            each.begin_an_epoch(make_fetcher)
        return self

    def fetch(self, indices: object) -> object:
        while len(self._active) > 1:
            self._active.rotate(-1)
            try:
                return self.last.fetch(indices)
            except StopIteration:
                self._active.pop()
        return self.last.fetch(indices)


def running_worker() -> Worker | None:
    return getattr(_current, "worker", None)


def without_workers() -> AbstractContextManager[None]:
    persistent = WeakKeyDictionary[DataLoader[Any], Workers]()

    def alone(original: Callable[..., object]) -> Callable[..., object]:
        def __iter__(loader: DataLoader[Any]) -> object:
            def start_workers(seed: int, make_fetcher: Callable[[Any], Any]) -> Workers:
                workers = persistent.get(loader) or Workers(loader, seed)
                if loader.persistent_workers:
                    persistent[loader] = workers
                return workers.begin_an_epoch(make_fetcher)

            own = copy.copy(loader)
            vars(own).update(num_workers=0, timeout=0)
            vars(own)["pin_memory"] &= torch.accelerator.is_available()
            if loader.num_workers:
                return with_own_fetcher(original, own, start_workers)
            return original(own)

        return __iter__

    def as_a_worker(original: Callable[[], Any]) -> Callable[[], object]:
        def get_worker_info() -> object:
            worker = None if frames.is_called_by_torch() else running_worker()
            if worker is None:
                return original()
            worker.is_known = True
            return worker.info

        return get_worker_info

    return together(
        patches.LOADER_WORKERS.applied_at("__iter__", alone),
        patches.LOADER_WORKERS.applied_at("get_worker_info", as_a_worker),
    )


def _can_be_copied(dataset: object) -> bool:
    """Return whether it is a stream of the user's, or one that only wraps such streams."""
    kind = type(dataset)
    if not issubclass(kind, IterableDataset) or hasattr(kind, "__del__"):
        return False
    if kind is ChainDataset:
        return type(parts := vars(dataset)["datasets"]) is list and all(map(_can_be_copied, parts))
    if kind.__module__.startswith("accelerate."):
        return _can_be_copied(vars(dataset).get("dataset"))
    return frames.is_own_class(kind)


def _as_after_a_fork(dataset: Any, copies: dict[int, object]) -> Any:
    """Copy a stream, so that no other copy sees its position move on."""
    if not _can_be_copied(dataset):
        return dataset
    if id(dataset) not in copies:
        kind: Any = type(dataset)
        own = copies[id(dataset)] = kind.__new__(kind)
        vars(own).update({name: _copy_of(each, copies) for name, each in vars(dataset).items()})
    return copies[id(dataset)]


def _copy_of(member: Any, copies: dict[int, object]) -> object:
    kind = type(member)
    if kind in (list, tuple) and member and _can_be_copied(member[0]):
        return kind(_as_after_a_fork(each, copies) for each in member)
    if kind in _CONTAINERS or (kind is numpy.ndarray and member.nbytes <= _MAX_COPIED):
        return copy.copy(member)
    if kind is torch.Generator:
        return member.clone_state()
    return copy.deepcopy(member) if kind in GENERATORS else _as_after_a_fork(member, copies)
