"""torch's fake mode, as a rank needs it: shared by threads, and entered for one op at a time.

Left on, it would tell torch.distributed that a compiler is tracing, which makes eager code wait at
once on every collective and skip DTensor's caches: no longer the job that the user runs.
"""

import threading
from typing import Any

import torch

from meshtrace._torch.dispatch import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    generator_of,
    without_dispatch,
)
from meshtrace._torch.modes import Args, Kwargs

_CPU = torch.device("cpu")


class _PerThread(threading.local):
    in_kernel = False


class Fakes(FakeTensorMode):
    _turn = threading.RLock()
    _thread = _PerThread()

    @property
    def in_kernel_invocation(self) -> bool:
        return self._thread.in_kernel

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value: bool) -> None:
        self._thread.in_kernel = value

    def __enter__(self) -> "Fakes":
        self._turn.acquire()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        try:
            super().__exit__(*error)
        finally:
            self._turn.release()

    def may_turn_const(self, tensor: torch.Tensor) -> bool:
        return False  # A tensor whose values are known is a real one.

    def blank(
        self, shape: tuple[int, ...], stride: tuple[int, ...], offset: int, dtype: torch.dtype
    ) -> torch.Tensor:
        """Return an empty value for a node of a compiled graph that is not computed.

        No mode sees it being made.
        """
        with without_dispatch():
            meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            if offset:
                span = offset + meta.untyped_storage().nbytes() // dtype.itemsize
                meta = meta.new_empty(span).as_strided(shape, stride, offset)
            return FakeTensor(self, meta, _CPU)

    def __deepcopy__(self, memo: dict[int, object]) -> "Fakes":
        return self  # A copied module's tensors must mix with the original's.


def move_generator(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Draw one number for a random op on fakes, so that the generator's state shows the draw."""
    if (generator := generator_of(op, args, kwargs)) is not None:
        torch.empty(1).uniform_(generator=generator)
