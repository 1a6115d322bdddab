"""Following the life of each storage."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import dense_part, disable_dynamo, local_part, storage_number
from meshtrace.estimating.taping.sizes import concrete
from meshtrace.estimating.taping.tape import Allocate, Free, Place, TapeEntry
from meshtrace.ir.estimates import Use


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory of the GPU's. In a compiled graph, several storages may stand for one."""

    allocation: Allocate
    holders: int = 0


class Buffers:
    def __init__(
        self, write: Callable[[TapeEntry], None], stream: Callable[[], int], *, has_gpus: bool
    ) -> None:
        """Without GPUs, the CPU's memory counts as the GPU's."""
        self._write, self._stream, self._has_gpus = write, stream, has_gpus
        self._numbers = itertools.count()
        self._known: dict[int, tuple[Buffer, weakref.ref[torch.UntypedStorage]]] = {}

    def storage_of(self, tensor: torch.Tensor) -> torch.UntypedStorage | None:
        local = dense_part(local_part(tensor))
        if local is None or not (local.is_cuda if self._has_gpus else local.is_cpu):
            return None
        return local.untyped_storage()

    def find(self, tensor: torch.Tensor) -> Buffer | None:
        storage = self.storage_of(tensor)
        known = None if storage is None else self._known.get(storage_number(storage))
        return known[0] if known else None

    def see(self, tensor: torch.Tensor, place: Callable[[], Place], size: int = 0) -> Buffer | None:
        """Return the tensor's buffer. A new one is allocated now, with at least ``size`` bytes."""
        if (storage := self.storage_of(tensor)) is None:
            return None
        if known := self._known.get(storage_number(storage)):
            return known[0]
        buffer = self.allocate(max(concrete(storage.nbytes()), size), place())
        self.bind(tensor, buffer)
        return buffer

    def allocate(self, size: int, place: Place, use: Use = "activations") -> Buffer:
        allocation = Allocate(next(self._numbers), size, self._stream(), place, use)
        self._write(allocation)
        return Buffer(allocation)

    def bind(self, tensor: torch.Tensor, buffer: Buffer) -> None:
        """Let a buffer live as long as this tensor's storage, unless that already has one."""
        storage = self.storage_of(tensor)
        if storage is None or (number := storage_number(storage)) in self._known:
            return
        buffer.holders += 1
        # torch keeps a storage's Python object for as long as the storage lives.
        watch = weakref.ref(storage, lambda _: self.release(self._known.pop(number)[0]))
        self._known[number] = (buffer, watch)

    def borrow(self, size: int, place: Place, use: Use) -> None:
        """Allocate and free at once, for what a kernel needs only while it runs."""
        self._write(Free(self.allocate(size, place, use).allocation.buffer))

    def release(self, buffer: Buffer) -> None:
        buffer.holders -= 1
        if not buffer.holders:
            self._write(Free(buffer.allocation.buffer))

    def resized(self, storage: torch.UntypedStorage, use: Use | None = None) -> None:
        """Note a storage's new size.

        An op only ever makes a storage larger. Any other resizing comes with its ``use``.
        """
        if not (known := self._known.get(storage_number(storage))):
            return
        buffer, size = known[0], concrete(storage.nbytes())
        if (old := buffer.allocation).bytes < size or (use and old.bytes > size):
            old.use = use or old.use
            buffer.allocation = self.allocate(size, old.place, old.use).allocation
            self._write(Free(old.buffer))

    def following_resizes(self) -> AbstractContextManager[None]:
        """Follow ``resize_`` of storages.

        This is how FSDP frees the weights that it has gathered, and makes room for them.
        """

        def wrap(original: Callable[..., object]) -> Callable[..., object]:
            @disable_dynamo
            def resize_(storage: torch.UntypedStorage, size: int) -> object:
                result = original(storage, size)
                self.resized(storage, "communication")
                return result

            return resize_

        return patches.STORAGES.applied_at("resize_", wrap)
