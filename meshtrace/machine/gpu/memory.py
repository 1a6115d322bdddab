"""Making and resizing a storage on the device. For these, torch bypasses the device's allocator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, hidden_from_modes
from meshtrace._torch.patching import together
from meshtrace._torch.storages import bytes_of, is_blank_storage, swap_memory

Function = Callable[..., Any]


def _making(original: Function) -> object:
    @disable_dynamo
    def __new__(cls: type, *args: Any, **kwargs: Any) -> object:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda":
            return original(cls, *args, **kwargs)
        with hidden_from_modes():
            if args and not isinstance(args[0], int):
                return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    return staticmethod(__new__)


def _resizing(original: Function) -> Function:
    @disable_dynamo
    def resize_(storage: torch.UntypedStorage, size: int) -> object:
        if storage.device.type != "cuda":
            return original(storage, size)
        with hidden_from_modes():
            new = torch.empty(size, dtype=torch.uint8, device=storage.device)
            if (kept := min(size, storage.nbytes())) and not is_blank_storage(storage):
                new[:kept] = bytes_of(storage)[:kept]
        swap_memory(storage, new.untyped_storage())
        return storage

    return resize_


def storages_of_ours() -> AbstractContextManager[None]:
    return together(
        patches.STORAGES.applied_at("__new__", _making),
        patches.STORAGES.applied_at("resize_", _resizing),
    )
