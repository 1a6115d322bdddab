"""Blank tensors: ordinary ones, whose storage is marked as holding no values.

The mark is on the storage, so views share it. torch keeps a storage's Python object, and so the
mark, for as long as the storage lives.
"""

import ctypes

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._torch.dispatch import FakeTensor, dense_part

#: Its value says whether the memory still holds the bytes that it had before it was marked.
_BLANK = "_meshtrace_blank"
#: The rest of a tag has six bits to the byte.
_TAG_START, TAG_SIZE = b"\x2d\x17", 8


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


def tag_bytes(tag: int) -> bytes:
    """Return what a saved blank starts with, to be known again. In any dtype it is finite."""
    return _TAG_START + bytes(tag >> 6 * place & 63 for place in range(TAG_SIZE - len(_TAG_START)))


def tag_at(storage: torch.UntypedStorage, offset: int = 0) -> int | None:
    """Return the tag that a storage holds at this byte, if it holds one."""
    if not holds_bytes(storage) or storage.nbytes() < offset + TAG_SIZE or not storage.data_ptr():
        return None
    start = ctypes.string_at(storage.data_ptr() + offset, TAG_SIZE)
    if (digits := start.removeprefix(_TAG_START)) == start or max(digits) > 63:
        return None
    return sum(digit << 6 * place for place, digit in enumerate(digits))
