"""Blank tensors: ordinary ones, whose storage is marked as holding no values.

The mark is on the storage, so views share it. torch keeps a storage's Python object, and so the
mark, for as long as the storage lives.
"""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._torch.dispatch import FakeTensor, dense_part

#: Its value says whether the memory still holds the bytes that it had before it was marked.
_BLANK = "_meshtrace_blank"


def mark_blank(storage: torch.UntypedStorage, *, keeps_bytes: bool = False) -> None:
    setattr(storage, _BLANK, keeps_bytes)


def is_blank_storage(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _BLANK)


def holds_bytes(storage: torch.UntypedStorage) -> bool:
    """Return whether a storage's memory has ever been given its values."""
    return storage.device.type != "meta" and getattr(storage, _BLANK, True)


def is_freed(storage: StorageWeakRef) -> bool:
    """Return whether a storage is gone, or has been resized to nothing."""
    alive = torch.UntypedStorage._new_with_weak_ptr(storage.cdata)
    return alive is None or not alive.nbytes()


def is_blank(tensor: torch.Tensor) -> bool:
    if torch._C._has_storage(tensor):
        return hasattr(tensor.untyped_storage(), _BLANK)
    return tensor.is_sparse and is_blank(dense_part(tensor))  # type: ignore[arg-type]


def has_data(tensor: torch.Tensor) -> bool:
    return not (is_blank(tensor) or tensor.is_meta or isinstance(tensor, FakeTensor))


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Give a storage the other's memory. torch swaps only equal sizes, or one with nothing."""
    storage._swap_data_ptr_(torch.UntypedStorage(0, device=storage.device))  # type: ignore[attr-defined]
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
