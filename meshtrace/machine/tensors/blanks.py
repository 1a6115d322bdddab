"""Making blank tensors, in memory that costs nothing until it is touched."""

import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import disable_dynamo, fake_mode_is_on, hidden_from_modes
from meshtrace._torch.storages import is_blank_storage, mark_blank, swap_memory

#: Python names it from 3.13 on. Without it, Linux refuses to map or to fork more than it has.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_SMALLEST_MAPPING = 1 << 16
_CPU = torch.device("cpu")


def blank(
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offset: int = 0,
) -> torch.Tensor:
    """Return a new blank tensor. The caller keeps modes from seeing that."""
    if offset or device.type == "cpu":
        size = span_of(shape, stride, offset) * dtype.itemsize
        if offset or size >= _SMALLEST_MAPPING:
            mark_blank(storage := _lazy_storage(size, device))
            return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride)
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    mark_blank(tensor.untyped_storage())
    return tensor


def blank_like(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    return blank(tensor.shape, tensor.stride(), tensor.dtype, device or tensor.device)


def zeros_on_demand(like: torch.Tensor) -> torch.Tensor:
    """Return a tensor that holds zeros, and takes memory only where it is written."""
    storage = _lazy_storage(like.nbytes, _CPU)
    return torch.empty(0, dtype=like.dtype, device=_CPU).set_(storage, 0, like.shape, like.stride())


def unseen_blank(
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offset: int,
) -> torch.Tensor:
    """Return a blank for a node of a compiled graph that is not computed."""
    if fake_mode_is_on():  # The graph is the body of a higher-order op.
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)
    with hidden_from_modes():
        return blank(shape, stride, dtype, device, offset)


def span_of(shape: Sequence[int], stride: Sequence[int], offset: int = 0) -> int:
    """Return how many elements a storage needs for this layout."""
    if 0 in shape:
        return 0
    return offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _lazy_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    if device.type != "cpu" or size < _SMALLEST_MAPPING:
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError:
        raise RuntimeError(f"cannot reserve addresses for {size} bytes") from None
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def grow(storage: torch.UntypedStorage, size: int) -> None:
    """Give a blank storage at least this size. torch would copy, and so touch, all of it."""
    if size > storage.nbytes():
        swap_memory(storage, _lazy_storage(size, storage.device))


def resizing_blanks() -> AbstractContextManager[None]:
    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        @disable_dynamo
        def resize_(storage: torch.UntypedStorage, size: int) -> object:
            if not is_blank_storage(storage):
                return original(storage, size)
            with hidden_from_modes():
                swap_memory(storage, _lazy_storage(size, storage.device))
            return storage

        return resize_

    return patches.STORAGES.applied_at("resize_", wrap)
