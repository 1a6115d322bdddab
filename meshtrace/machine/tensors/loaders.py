"""DataLoaders without their workers, since no mode would see what these do."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from meshtrace._torch import frames, patches
from meshtrace._torch.patching import together


def without_workers() -> AbstractContextManager[None]:
    #: The datasets that were meant for workers. They are held, so that no id is used again.
    datasets: dict[int, object] = {}

    def alone(original: Callable[..., object]) -> Callable[..., object]:
        def __iter__(loader: DataLoader[object]) -> object:
            if loader.num_workers:
                datasets[id(loader.dataset)] = loader.dataset
            own = copy.copy(loader)
            vars(own).update(num_workers=0, timeout=0)
            vars(own)["pin_memory"] &= torch.accelerator.is_available()
            return original(own)

        return __iter__

    def as_the_only_worker(original: Callable[[], Any]) -> Callable[[], object]:
        def get_worker_info() -> object:
            for frame in () if frames.is_called_by_torch() else frames.outwards():
                iterator = frame.f_locals.get("self") if frames.LOADER.runs(frame) else None
                if id(dataset := getattr(iterator, "_dataset", None)) in datasets:
                    seed = torch.initial_seed()
                    return SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=dataset)
            return original()

        return get_worker_info

    return together(
        patches.LOADER_WORKERS.applied_at("__iter__", alone),
        patches.LOADER_WORKERS.applied_at("get_worker_info", as_the_only_worker),
    )
