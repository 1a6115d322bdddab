"""DataLoaders without their worker processes, since no mode would see what these do.

The rank fetches as each worker would: with that one's random state, and from its copy of a stream.
"""

import copy
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch.utils.data import DataLoader

from meshtrace._torch import frames, patches
from meshtrace._torch.generators import RandomState, host_generators
from meshtrace._torch.loaders import numpy_seed_for, with_own_fetcher
from meshtrace._torch.patching import together
from meshtrace.machine.tensors.pausing import main_thread_paused
from meshtrace.machine.tensors.stream_copies import can_be_copied
from meshtrace.machine.tensors.worker_views import View

_current = threading.local()
#: The worker in which each thread was started.
_homes: "WeakKeyDictionary[threading.Thread, Worker]" = WeakKeyDictionary()


class WorkerInfo(SimpleNamespace):
    """Like torch's, but it notes when the script reads ``id``, by which data may be shared out."""

    is_known = False

    @property
    def id(self) -> int:
        self.is_known = True
        return vars(self)["id"]


class Worker:
    def __init__(self, loader: DataLoader[Any], seed: int, number: int, count: int) -> None:
        self.number = number
        self._view = View(loader.dataset) if can_be_copied(loader.dataset) else None
        dataset = self._view.stream if self._view else loader.dataset
        self.info = WorkerInfo(id=number, num_workers=count, seed=seed + number, dataset=dataset)
        self.random_state, self.is_persistent = RandomState.now(), loader.persistent_workers
        #: Whether its last fetch has used a default generator.
        self.has_drawn = False
        self._fetcher: Any = None
        with self._running():
            random.seed(self.info.seed)
            torch.default_generator.manual_seed(self.info.seed)
            numpy.random.seed(numpy_seed_for(seed, number))
            if loader.worker_init_fn and self._view:
                self._view.initialize(loader.worker_init_fn, number)
            elif loader.worker_init_fn:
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
        with main_thread_paused(), self._view.in_force() if self._view else nullcontext():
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
        count = loader.num_workers if can_be_copied(loader.dataset) else 1
        self.all = [Worker(loader, seed, number, count) for number in range(count)]
        #: Those that have batches left. The one that has given the last comes last.
        self._active = deque(self.all)

    @property
    def last(self) -> Worker:
        return self._active[-1]

    def begin_an_epoch(self, make_fetcher: Callable[[Any], Any]) -> "Workers":
        self._active = deque(self.all)
        for each in self.all:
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
    return getattr(_current, "worker", None) or _homes.get(threading.current_thread())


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
            return worker.info if worker else original()

        return get_worker_info

    def in_its_worker(original: Callable[[threading.Thread], None]) -> Callable[..., None]:
        def start(thread: threading.Thread) -> None:
            if worker := running_worker():
                _homes[thread] = worker
            original(thread)

        return start

    return together(
        patches.LOADER_WORKERS.applied_at("start", in_its_worker),
        patches.LOADER_WORKERS.applied_at("__iter__", alone),
        patches.LOADER_WORKERS.applied_at("get_worker_info", as_a_worker),
    )
