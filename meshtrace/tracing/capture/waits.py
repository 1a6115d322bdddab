"""When a rank waits for each collective that it started."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.distributed_c10d import _world
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._compat.patching import patch, together
from meshtrace.ir.journal import Entry, Journal
from meshtrace.tracing.capture.comm_ops import tensors_in
from meshtrace.tracing.capture.mode import PLUMBING


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Equal for a tensor and its views. It holds no data, and is never reused for another."""
    return StorageWeakRef(tensor.untyped_storage())


def is_asynchronous(op: Any, bound: Mapping[str, Any]) -> bool:
    if op.namespace == "c10d":
        return bool(op._schema.returns) and bool(bound.get("async_op", True))
    return "c10d_functional" in op.namespace


class Waits:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._by_storage: dict[StorageWeakRef, list[int]] = {}
        self._self_waiting: set[StorageWeakRef] = set()
        self._by_work: dict[int, tuple[dist.Work, Sequence[int]]] = {}
        #: Calls whose wait is in C++ or in a future, where we cannot see it.
        self._handed_over: list[int] = []

    def watching(self) -> AbstractContextManager[None]:
        def seeing(note: Callable[[Sequence[int]], None]) -> Callable[[Any], Any]:
            def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
                @torch._disable_dynamo
                def method(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
                    note(self._by_work.pop(id(work), (None, ()))[1])
                    return original(work, *args, **kwargs)

                return method

            return wrap

        def seeing_trigger(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
            """AOT waits for a region's inputs while it compiles, when no dispatch mode is on."""

            @torch._disable_dynamo
            def trigger_wait(tensor: AsyncCollectiveTensor) -> Any:
                if type(tensor.elem) in (torch.Tensor, FakeTensor):
                    self.wait_for([tensor.elem])
                return original(tensor)

            return trigger_wait

        waiting, handing = seeing(self._wait), seeing(self._handed_over.extend)
        return together(
            patch("work-waits", AsyncCollectiveTensor, "trigger_wait", seeing_trigger),
            *(patch("work-waits", cls, "wait", waiting) for cls in (FakeWork, dist.Work)),
            *(
                patch("work-waits", dist.Work, name, handing)
                for name in ("get_future", "is_completed")
            ),
        )

    def started(self, op: Any, indices: Sequence[int], result: Any) -> None:
        if op.namespace != "c10d":
            tensors = tensors_in(result)
            each = indices if len(indices) == len(tensors) else [indices[0]] * len(tensors)
            for tensor, index in zip(tensors, each, strict=True):
                self._by_storage.setdefault(storage_of(tensor), []).append(index)
        elif _world.pg_coalesce_state or not _called_from_python_api():
            self._handed_over += indices
        else:
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            self._by_work[id(work)] = (work, indices)

    def wait_for(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self._wait(self._by_storage.pop(storage_of(tensor), ()))

    def wrapped(self, tensor: torch.Tensor) -> None:
        """An AsyncCollectiveTensor waits by itself, for whoever uses it after the step."""
        if (storage := storage_of(tensor)) in self._by_storage:
            self._self_waiting.add(storage)

    def finish(self) -> None:
        for storage, indices in self._by_storage.items():
            if storage in self._self_waiting and not storage.expired():
                self._wait(indices)
        self._wait(self._handed_over)

    def _wait(self, indices: Sequence[int]) -> None:
        for index in indices:
            if self.journal.collectives[index].wait is None:
                self.journal.add(Entry(wait=index))


def _called_from_python_api() -> bool:
    """Whether Python code gets the Work. DDP's reducer, for one, keeps it in C++."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(PLUMBING):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == dist.distributed_c10d.__name__
