"""DataLoaders without their workers, since no mode would see what these do."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import together


def without_workers() -> AbstractContextManager[None]:
    #: The datasets that were meant for workers. They are held, so that no id is used again.
    datasets: dict[int, object] = {}
    starting: list[object] = []

    def alone(original: Callable[..., object]) -> Callable[..., object]:
        def __iter__(loader: DataLoader[object]) -> object:
            if loader.num_workers and id(loader.dataset) not in datasets:
                datasets[id(loader.dataset)] = loader.dataset
                if loader.worker_init_fn is not None:
                    starting.append(loader.dataset)
                    with _keeping_random_states():
                        loader.worker_init_fn(0)
                    starting.clear()
            own = copy.copy(loader)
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
