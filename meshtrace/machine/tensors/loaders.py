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
from meshtrace._torch.dispatch import disable_dynamo, hidden_from_modes
from meshtrace._torch.loaders import numpy_seed_for, with_own_fetcher
from meshtrace._torch.patching import together

_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
_CONTAINERS = (list, dict, set, deque)
#: A larger array is the data, and no order or position.
_MAX_COPIED = 1 << 26
_current = threading.local()


class Worker:
    #: How many fetches of all workers have drawn from Python's or NumPy's default generator.
    draws = 0

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        dataset = _as_after_a_fork(loader.dataset)
        self._info = SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=dataset)
        self._states = _states()
        self._fetcher: Any = None
        with self._running():
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            numpy.random.seed(numpy_seed_for(seed, 0))
            if loader.worker_init_fn is not None:
                loader.worker_init_fn(0)

    def begin_an_epoch(self, make_fetcher: Callable[[Any], Any]) -> "Worker":
        with self._running():
            self._fetcher = make_fetcher(self._info.dataset)
        return self

    def fetch(self, indices: object) -> object:
        before = self._states
        # On another thread, a swap would undo what the rank draws in the meantime.
        with self._running(swaps=threading.current_thread() is threading.main_thread()):
            batch = self._fetcher.fetch(indices)
        Worker.draws += _without_torchs(before) != _without_torchs(self._states)
        return batch

    @contextmanager
    def _running(self, *, swaps: bool = True) -> Iterator[None]:
        ranks, outer = _states(), getattr(_current, "info", None)
        if swaps:
            _set_states(self._states)
        _current.info = self._info
        try:
            yield
        finally:
            self._states, _current.info = _states(), outer
            if swaps:
                _set_states(ranks)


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
            info = None if frames.is_called_by_torch() else getattr(_current, "info", None)
            return info or original()

        return get_worker_info

    return together(
        patches.LOADER_WORKERS.applied_at("__iter__", alone),
        patches.LOADER_WORKERS.applied_at("get_worker_info", as_the_only_worker),
    )


def _as_after_a_fork(dataset: Any) -> Any:
    """Copy a stream of the user's, so that the rank's own does not see its position move on."""
    kind: Any = type(dataset)
    is_a_stream = issubclass(kind, IterableDataset) and frames.is_own_class(kind)
    if not is_a_stream or hasattr(kind, "__del__"):
        return dataset
    own = kind.__new__(kind)
    vars(own).update({name: _copy_of(each) for name, each in vars(dataset).items()})
    return own


def _copy_of(member: Any) -> object:
    kind = type(member)
    if kind in _CONTAINERS or (kind is numpy.ndarray and member.nbytes <= _MAX_COPIED):
        return copy.copy(member)
    return copy.deepcopy(member) if kind in _GENERATORS else _as_after_a_fork(member)


def _generators() -> list[torch.Generator]:
    """A worker's ``torch.manual_seed`` does not reach the rank's GPU."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *(torch.cuda.default_generators[each] for each in gpus)]


@disable_dynamo
def _states() -> tuple[Any, ...]:
    with hidden_from_modes():
        torchs = [(each, each.get_state()) for each in _generators()]
    return random.getstate(), numpy.random.get_state(), torchs


@disable_dynamo
def _set_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    numpy.random.set_state(states[1])
    with hidden_from_modes():
        for generator, state in states[2]:
            generator.set_state(state)


def _without_torchs(states: tuple[Any, ...]) -> object:
    _, key, position, *_ = states[1]
    return states[0], key.tobytes(), position
