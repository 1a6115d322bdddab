"""Finding the moment at which a rank waits for each collective that it started."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._torch import frames, patches
from meshtrace._torch.c10d import WRAP_PENDING, AsyncCollectiveTensor, world
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import FakeTensor, disable_dynamo, storage_of
from meshtrace._torch.layers import Wrap
from meshtrace._torch.patching import together
from meshtrace.capture.events import CallReturned, OpRan, Waited
from meshtrace.capture.stream import Stream


class Waits:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._by_storage: dict[StorageWeakRef, list[int]] = {}
        #: Results inside an AsyncCollectiveTensor, which waits for whoever uses it after the step.
        self._self_waiting: set[StorageWeakRef] = set()
        self._by_work: dict[int, tuple[dist.Work, Sequence[int]]] = {}
        #: Calls whose wait is in C++ or in a future, where we cannot see it.
        self._handed_over: list[int] = []
        stream.listen(CallReturned, self._see_call)
        stream.listen(OpRan, self._see_op)

    def watching(self) -> AbstractContextManager[None]:
        def seeing(note: Callable[[Sequence[int]], None]) -> Wrap:
            def wrap(original: Callable[..., object]) -> Callable[..., object]:
                @disable_dynamo
                def method(work: dist.Work, *args: object, **kwargs: object) -> object:
                    note(self._by_work.pop(id(work), (None, ()))[1])
                    return original(work, *args, **kwargs)

                return method

            return wrap

        def seeing_trigger(original: Callable[..., object]) -> Callable[..., object]:
            """AOT waits for a region's inputs while it compiles, when no dispatch mode is on."""

            @disable_dynamo
            def trigger_wait(tensor: AsyncCollectiveTensor) -> object:
                if type(tensor.elem) in (torch.Tensor, FakeTensor):
                    self.wait_for([tensor.elem])
                return original(tensor)

            return trigger_wait

        patch = patches.WORK_WAITS
        return together(
            patch.applied_at("trigger_wait", seeing_trigger),
            patch.applied_at("wait", seeing(self._wait)),
            patch.applied_at("get_future", seeing(self._handed_over.extend)),
            patch.applied_at("is_completed", seeing(self._handed_over.extend)),
        )

    def _see_call(self, event: CallReturned) -> None:
        call, result = event.call, event.result
        if call.collectives[0].wait is not None:
            return
        if call.op.namespace != "c10d":
            tensors, indices = tensors_in(result), call.indices
            each = indices if len(indices) == len(tensors) else [indices[0]] * len(tensors)
            for tensor, index in zip(tensors, each, strict=True):
                self._by_storage.setdefault(storage_of(tensor), []).append(index)
        elif world().pg_coalesce_state or not _python_gets_the_work():
            self._handed_over += call.indices
        else:
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            self._by_work[id(work)] = (work, call.indices)

    def _see_op(self, event: OpRan) -> None:
        if event.op is WRAP_PENDING and (storage := storage_of(event.args[0])) in self._by_storage:
            self._self_waiting.add(storage)

    def wait_for(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._wait(self._by_storage.pop(storage_of(tensor), ()))

    def finish(self) -> None:
        for storage, indices in self._by_storage.items():
            if storage in self._self_waiting and not storage.expired():
                self._wait(indices)
        self._wait(self._handed_over)

    def _wait(self, indices: Iterable[int]) -> None:
        for index in indices:
            if self._stream.notes.journal.collectives[index].wait is None:
                self._stream.emit(Waited(index))


def _python_gets_the_work() -> bool:
    """DDP's reducer, for one, keeps the Work in C++."""
    caller = frames.caller_of_op()
    return caller is not None and frames.C10D.runs(caller)
