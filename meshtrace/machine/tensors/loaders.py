"""DataLoaders without their workers, since no mode would see what these do."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import together


def without_workers() -> AbstractContextManager[None]:
    #: The datasets that were meant for workers. They are held, so that no id is used again.
    datasets: dict[int, object] = {}
    starting: list[object] = []
    copies = WeakKeyDictionary[DataLoader[object], Any]()

    def as_a_worker_has_it(loader: DataLoader[object]) -> object:
        dataset = loader.dataset
        if _needs_a_copy(dataset):
            if not (loader.persistent_workers and loader in copies):
                datasets.pop(id(copies.get(loader)), None)
                copies[loader] = copy.copy(dataset)
            dataset = copies[loader]
        if id(dataset) not in datasets:
            datasets[id(dataset)] = dataset
            if loader.worker_init_fn is not None:
                starting.append(dataset)
                with _keeping_random_states():
                    loader.worker_init_fn(0)
                starting.clear()
        return dataset

    def alone(original: Callable[..., object]) -> Callable[..., object]:
        def __iter__(loader: DataLoader[object]) -> object:
            own = copy.copy(loader)
            if loader.num_workers:
                vars(own)["dataset"] = as_a_worker_has_it(loader)
            vars(own).update(num_workers=0, timeout=0)
            vars(own)["pin_memory"] &= torch.accelerator.is_available()
            return original(own)

        return __iter__

    def as_the_only_worker(original: Callable[[], Any]) -> Callable[[], object]:
        def get_worker_info() -> object:
            if starting:
                return _only_worker(starting[-1])
            for frame in () if frames.is_called_by_torch() else frames.outwards():
                iterator = frame.f_locals.get("self") if frames.LOADER.runs(frame) else None
                if id(dataset := getattr(iterator, "_dataset", None)) in datasets:
                    return _only_worker(dataset)
            return original()

        return get_worker_info

    return together(
        patches.LOADER_WORKERS.applied_at("__iter__", alone),
        patches.LOADER_WORKERS.applied_at("get_worker_info", as_the_only_worker),
    )


def _needs_a_copy(dataset: object) -> bool:
    """A stream's position moves on in its worker's copy, and the rank's own does not see that."""
    is_a_stream = isinstance(dataset, IterableDataset) and frames.is_own_class(type(dataset))
    return is_a_stream and not hasattr(dataset, "__del__")


def _only_worker(dataset: object) -> object:
    return SimpleNamespace(id=0, num_workers=1, seed=torch.initial_seed(), dataset=dataset)


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """A worker seeds its own generators, and not those of the rank."""
    pythons, numpys = random.getstate(), numpy.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus):
        yield
    random.setstate(pythons)
    numpy.random.set_state(numpys)
