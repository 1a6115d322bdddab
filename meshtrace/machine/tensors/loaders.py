"""DataLoaders without their workers, since no mode would see what these do.

The rank fetches as the only worker would: with random states of its own, from a copy of a stream.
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
from torch.utils.data import DataLoader, IterableDataset

from meshtrace._torch import frames, patches
from meshtrace._torch.generators import GENERATORS, RandomState, host_generators
from meshtrace._torch.loaders import numpy_seed_for, with_own_fetcher
from meshtrace._torch.patching import together
from meshtrace.machine.tensors.pausing import main_thread_paused

_CONTAINERS = (list, dict, set, deque)
#: A larger array is the data, and no order or position.
_MAX_COPIED = 1 << 26
_current = threading.local()


class Worker:
    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        dataset = _as_after_a_fork(loader.dataset, {})
        self.info = SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=dataset)
        self.random_state, self.is_persistent = RandomState.now(), loader.persistent_workers
        #: Whether its last fetch has used a default generator.
        self.has_drawn = False
        self._fetcher: Any = None
        with self._running():
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            numpy.random.seed(numpy_seed_for(seed, 0))
            if loader.worker_init_fn is not None:
                loader.worker_init_fn(0)

    def begin_an_epoch(self, make_fetcher: Callable[[Any], Any]) -> "Worker":
        with self._running():
            self._fetcher = make_fetcher(self.info.dataset)
        return self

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


def running_worker() -> Worker | None:
    return getattr(_current, "worker", None)


def without_workers() -> AbstractContextManager[None]:
    persistent = WeakKeyDictionary[DataLoader[Any], Worker]()

    def alone(original: Callable[..., object]) -> Callable[..., object]:
        def __iter__(loader: DataLoader[Any]) -> object:
            def start_a_worker(seed: int, make_fetcher: Callable[[Any], Any]) -> Worker:
                worker = persistent.get(loader) or Worker(loader, seed)
                if loader.persistent_workers:
                    persistent[loader] = worker
                return worker.begin_an_epoch(make_fetcher)

            own = copy.copy(loader)
            vars(own).update(num_workers=0, timeout=0)
            vars(own)["pin_memory"] &= torch.accelerator.is_available()
            if loader.num_workers:
                return with_own_fetcher(original, own, start_a_worker)
            return original(own)

        return __iter__

    def as_the_only_worker(original: Callable[[], Any]) -> Callable[[], object]:
        def get_worker_info() -> object:
            worker = None if frames.is_called_by_torch() else running_worker()
            return worker.info if worker else original()

        return get_worker_info

    return together(
        patches.LOADER_WORKERS.applied_at("__iter__", alone),
        patches.LOADER_WORKERS.applied_at("get_worker_info", as_the_only_worker),
    )


def _as_after_a_fork(dataset: Any, copies: dict[int, object]) -> Any:
    """Copy a stream of the user's, so that the rank's own does not see its position move on."""
    kind: Any = type(dataset)
    is_a_stream = issubclass(kind, IterableDataset) and frames.is_own_class(kind)
    if not is_a_stream or hasattr(kind, "__del__"):
        return dataset
    if id(dataset) not in copies:
        own = copies[id(dataset)] = kind.__new__(kind)
        vars(own).update({name: _copy_of(each, copies) for name, each in vars(dataset).items()})
    return copies[id(dataset)]


def _copy_of(member: Any, copies: dict[int, object]) -> object:
    kind = type(member)
    if kind in _CONTAINERS or (kind is numpy.ndarray and member.nbytes <= _MAX_COPIED):
        return copy.copy(member)
    return copy.deepcopy(member) if kind in GENERATORS else _as_after_a_fork(member, copies)
