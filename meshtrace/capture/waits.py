"""Finding the moment at which a rank waits for each collective that it started.

A functional collective is known by its result's storage. Any other is known by its handles: its
Work, the futures made from that, and the Work of the coalesced block that it is in.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._torch import frames, patches
from meshtrace._torch.c10d import GROUP_METHODS, WRAP_PENDING, AsyncCollectiveTensor
from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import (
    backward_number,
    disable_dynamo,
    in_backward,
    storage_of,
)
from meshtrace._torch.patching import together
from meshtrace.capture.events import CallReturned, CallsTakenBack, OpRan, Waited
from meshtrace.capture.stream import Stream

Method = Callable[..., object]


@dataclass(slots=True)
class _Handle:
    #: It is held so that its id is not given to another object.
    value: object
    indices: Sequence[int]
    #: The instruction that last asked whether it is done, and the calls started by then.
    last_poll: Hashable = None
    thread: int = field(default_factory=threading.get_ident)


class _Callbacks(threading.local):
    #: Whether a future's callback is running. What that waits for does not hold up the step.
    running = False
    #: The calls whose end it follows.
    after: Sequence[int] = ()


class Waits:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._by_storage: dict[StorageWeakRef, list[int]] = {}
        #: Results inside an AsyncCollectiveTensor, which waits for whoever uses it after the step.
        self._self_waiting: set[StorageWeakRef] = set()
        self._handles: dict[int, _Handle] = {}
        #: For each group inside a coalesced block, the calls of that block.
        self._coalescing: dict[dist.ProcessGroup, list[int]] = {}
        #: Calls that count as waited for if no wait is seen, because C++ or a callback may do it,
        #: or because one look found them done. With each, the calls started by then, if known.
        self._presumed: dict[int, int | None] = {}
        self._callbacks = _Callbacks()
        #: The backward pass that made the last call, and the first call that it made.
        self._backward = (-1, 0)
        stream.listen(CallReturned, self._see_call)
        stream.listen(OpRan, self._see_op)
        stream.listen(CallsTakenBack, self._close_graph)

    def watching(self) -> AbstractContextManager[None]:
        wrappers = {
            "wait": self._blocking,
            "synchronize": self._blocking,
            "block_current_stream": self._blocking,
            "is_completed": self._polling,
            "done": self._polling,
            "get_future": self._deriving,
            "get_future_result": self._deriving,
            "_collect_all": self._deriving,
            "then": self._calling_back,
            "add_done_callback": self._calling_back,
            "set_result": self._relaying,
            "set": self._relaying,
            "_start_coalescing": self._opening,
            "_end_coalescing": self._closing,
            "trigger_wait": self._triggering,
        }
        return together(
            *(
                patches.WORK_WAITS.applied_at(name, lambda old, new=wrap: disable_dynamo(new(old)))  # type: ignore[misc]
                for name, wrap in wrappers.items()
            )
        )

    def _blocking(self, original: Method) -> Method:
        def method(handle: object, *args: object, **kwargs: object) -> object:
            if not self._callbacks.running and (known := self._handles.pop(id(handle), None)):
                if _is_helper_thread() and known.thread != threading.get_ident():
                    self._presumed |= dict.fromkeys(known.indices)
                else:
                    self._wait(known.indices)
            return original(handle, *args, **kwargs)

        return method

    def _polling(self, original: Method) -> Method:
        """Count repeated polls from one place, with no call between, as a wait.

        A single poll is none.
        """

        def method(handle: object) -> object:
            is_done, known = original(handle), self._handles.get(id(handle))
            if known and not self._callbacks.running:
                stack = frames.outwards(sys._getframe(1))
                asker = next(f for f in stack if not frames.passes_a_poll_on(frames.file_of(f)))
                started = len(self._stream.notes.journal.collectives)
                poll, earlier = (asker.f_code, asker.f_lineno, started), known.last_poll
                known.last_poll = poll
                # A loop's test is compiled twice, so the line tells the place, not the offset.
                if poll == earlier:
                    self._wait(known.indices)
                elif is_done:
                    for index in known.indices:
                        self._presumed[index] = self._presumed.get(index) or started
            return is_done

        return method

    def _deriving(self, original: Method) -> Method:
        def method(given: object, *args: object, **kwargs: object) -> object:
            result = original(given, *args, **kwargs)
            sources = given if isinstance(given, list | tuple) else [given]
            known = filter(None, (self._handles.get(id(each)) for each in sources))
            if indices := [index for each in known for index in each.indices]:
                self._presumed |= dict.fromkeys(set(indices) - self._presumed.keys())
                self._hold(result, indices)
            return result

        return method

    def _calling_back(self, original: Method) -> Method:
        def method(future: object, callback: Callable[[object], object]) -> object:
            known, state = self._handles.get(id(future)), self._callbacks

            def marked(done: object) -> object:
                outer = state.running, state.after
                state.running, state.after = True, known.indices if known else ()
                try:
                    return callback(done)
                finally:
                    state.running, state.after = outer

            return self._deriving(original)(future, marked)

        return method

    def _relaying(self, original: Method) -> Method:
        """Let a future or an event that a callback completes stand for that callback's calls."""

        def method(handle: object, *args: object) -> object:
            if self._callbacks.after:
                self._hold(handle, self._callbacks.after)
            return original(handle, *args)

        return method

    def _opening(self, original: Method) -> Method:
        def method(group: dist.ProcessGroup, *args: object, **kwargs: object) -> object:
            self._coalescing[group] = []
            return original(group, *args, **kwargs)

        return method

    def _closing(self, original: Method) -> Method:
        def method(group: dist.ProcessGroup, *args: object, **kwargs: object) -> object:
            work = original(group, *args, **kwargs)
            self._hold(work, self._coalescing.pop(group, ()))
            return work

        return method

    def _triggering(self, original: Method) -> Method:
        """Note AOT's wait for a region's inputs, which it makes while no dispatch mode is on."""

        def trigger_wait(tensor: AsyncCollectiveTensor) -> object:
            if type(tensor.elem) is torch.Tensor:
                self.wait_for([tensor.elem])
            return original(tensor)

        return trigger_wait

    def _hold(self, handle: object, indices: Sequence[int]) -> None:
        if handle is not None:
            self._handles[id(handle)] = _Handle(handle, indices)

    def _see_call(self, event: CallReturned) -> None:
        call, result = event.call, event.result
        self._see_backward_end(call.indices[0])
        if call.collectives[0].wait is not None:
            return
        if call.op.namespace != "c10d":
            tensors, indices = tensors_in(result), call.indices
            each = indices if len(indices) == len(tensors) else [indices[0]] * len(tensors)
            for tensor, index in zip(tensors, each, strict=True):
                self._by_storage.setdefault(storage_of(tensor), []).append(index)
            return
        self._coalescing.get(call.group, []).extend(call.indices)
        # Inside a coalesced block, NCCL gives no Work for a call.
        if (boxed := result[-1] if isinstance(result, tuple) else result) is not None:
            if _python_gets_the_work():
                self._hold(dist.Work.unbox(boxed), call.indices)
            else:
                is_over = not in_backward()  # C++ waits before it returns to Python.
                self._presumed |= dict.fromkeys(
                    call.indices, call.indices.stop if is_over else None
                )

    def _see_backward_end(self, index: int) -> None:
        """Count the calls of a backward pass as waited for, once a call comes from outside it."""
        (number, first), now = self._backward, backward_number()
        if now != number:
            self._backward = (now, index)
            for earlier in range(first, index) if number != -1 else ():
                if self._presumed.get(earlier, 0) is None:
                    self._presumed[earlier] = index

    def _see_op(self, event: OpRan) -> None:
        if event.op is WRAP_PENDING and (storage := storage_of(event.args[0])) in self._by_storage:
            self._self_waiting.add(storage)

    def _close_graph(self, event: CallsTakenBack) -> None:
        """Count a CUDA graph's calls as waited for, since a replay ends only when they have."""
        self._wait(range(event.first, len(self._stream.notes.journal.collectives)))
        self._presumed = {n: started for n, started in self._presumed.items() if n < event.first}
        self._by_storage = {k: v for k, v in self._by_storage.items() if v[0] < event.first}
        self._handles = {
            k: v for k, v in self._handles.items() if max(v.indices, default=0) < event.first
        }

    def wait_for(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._wait(self._by_storage.pop(storage_of(tensor), ()))

    def finish(self) -> None:
        for storage, indices in self._by_storage.items():
            if storage in self._self_waiting and not storage.expired():
                self._wait(indices)
        self.settle()

    def settle(self) -> None:
        for index, started in sorted(self._presumed.items()):
            self._wait([index], started)
        self._presumed.clear()

    def _wait(self, indices: Iterable[int], started: int | None = None) -> None:
        for index in indices:
            if self._stream.notes.journal.collectives[index].wait is None:
                self._stream.emit(Waited(index, started))


def _is_helper_thread() -> bool:
    """Return whether this thread's waits leave the step running.

    Those of autograd's thread on GPUs do not.
    """
    return threading.current_thread() is not threading.main_thread() and not in_backward()


def _python_gets_the_work() -> bool:
    """Return whether Python called a method of the group. DDP's reducer keeps its Work in C++."""
    caller = frames.caller_of_op()
    return caller is not None and (
        frames.C10D.runs(caller)
        or not GROUP_METHODS.isdisjoint(caller.f_code.co_names)
        or frames.is_user_file(frames.file_of(caller))
    )
