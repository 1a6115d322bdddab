"""Following the life of each storage."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import msgspec
import torch

from meshtrace._torch import patches
from meshtrace._torch.dispatch import (
    dense_part,
    disable_dynamo,
    in_backward,
    local_part,
    storage_number,
)
from meshtrace.estimating.taping.sizes import concrete
from meshtrace.estimating.taping.tape import HOST, MAIN_STREAM, Allocate, Free, Place, TapeEntry
from meshtrace.ir.estimates import Use

#: Smaller tensors on the host are counters and indices, and are left out.
_LEAST_ON_HOST = 1 << 12


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. In a compiled graph, several storages may stand for one."""

    allocation: Allocate
    holders: int = 0


class Buffers:
    def __init__(
        self, write: Callable[[TapeEntry], None], stream: Callable[[], int], *, has_gpus: bool
    ) -> None:
        """Without GPUs, the CPU's memory counts as the GPU's."""
        self._write, self._stream, self._has_gpus = write, stream, has_gpus
        self._count = 0
        self._known: dict[int, tuple[Buffer, weakref.ref[torch.UntypedStorage]]] = {}
        #: Buffers with lower numbers were made in the set-up.
        self.set_up = 0
        #: While a CUDA graph is captured: its pool, in the place of a stream.
        self.pool: int | None = None
        self._nothing = Buffer(Allocate(-1, 0, MAIN_STREAM, Place("forward", None, None)), 1)

    def end_set_up(self) -> None:
        self.set_up = self._count

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return self._has_gpus and tensor.is_cpu

    def storage_of(self, tensor: torch.Tensor) -> torch.UntypedStorage | None:
        local = dense_part(local_part(tensor))
        return None if local is None or local.is_meta else local.untyped_storage()

    def find(self, tensor: torch.Tensor) -> Buffer | None:
        storage = self.storage_of(tensor)
        known = None if storage is None else self._known.get(storage_number(storage))
        return known[0] if known else None

    def see(self, tensor: torch.Tensor, place: Callable[[], Place]) -> Buffer | None:
        """Return the buffer of a tensor that some code has. On the GPU, a new one is allocated now.

        On the host, a tensor that no op has made may well be a file's pages.
        """
        return self.find(tensor) if self.is_on_host(tensor) else self.see_made(tensor, place)

    def see_made(
        self, tensor: torch.Tensor, place: Callable[[], Place], size: int = 0
    ) -> Buffer | None:
        """Return the buffer of an op's result. A new one has at least ``size`` bytes."""
        if (storage := self.storage_of(tensor)) is None:
            return None
        if known := self._known.get(storage_number(storage)):
            return known[0]
        size, is_on_host = max(concrete(storage.nbytes()), size), self.is_on_host(tensor)
        if is_on_host and size < _LEAST_ON_HOST:
            return None
        self.bind(tensor, buffer := self.allocate(size, place(), is_on_host=is_on_host))
        return buffer

    def allocate(
        self, size: int, place: Place, use: Use = "activations", *, is_on_host: bool = False
    ) -> Buffer:
        stream = HOST if is_on_host else self.pool or self._stream()
        allocation = Allocate(self._count, size, stream, place, use)
        self._count += 1
        self._write(allocation)
        return Buffer(allocation)

    def leave_out(self, tensor: torch.Tensor) -> None:
        """Let a tensor that is not yet known take no memory."""
        self.bind(tensor, self._nothing)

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
        if not (known := self._known.get(storage_number(storage))) or known[0] is self._nothing:
            return
        buffer, size = known[0], concrete(storage.nbytes())
        if (old := buffer.allocation).bytes < size or (use and old.bytes > size):
            old.use = use or old.use
            new = self.allocate(size, self._here(old.place), old.use, is_on_host=old.stream == HOST)
            buffer.allocation = new.allocation
            self._write(Free(old.buffer))

    @staticmethod
    def _here(made: Place) -> Place:
        """Return where a storage was made, with the phase in which it is resized."""
        return msgspec.structs.replace(made, phase="backward" if in_backward() else "forward")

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
