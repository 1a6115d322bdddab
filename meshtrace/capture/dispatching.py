"""The dispatch mode that turns every op of the step into events."""

import threading
from collections.abc import Callable
from functools import partial

import torch

from meshtrace._torch import comm_ops
from meshtrace._torch.compiler import is_compiling
from meshtrace._torch.dispatch import (
    READ_SCALAR,
    HigherOrderOperator,
    OpOverload,
    fake_mode_is_on,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands
from meshtrace.capture.calls import CallReader
from meshtrace.capture.custom_ops import Communicates, CustomOps
from meshtrace.capture.events import (
    CallReturned,
    HigherOrderRan,
    ModuleEntered,
    OpRan,
    SubclassOp,
    SubclassOpRan,
    TensorsConsumed,
    ValueRead,
)
from meshtrace.capture.higher_order import run_higher_order
from meshtrace.capture.module_calls import ModuleCalls
from meshtrace.capture.stream import Stream
from meshtrace.capture.waits import Waits


class _Current(threading.local):
    #: Set while we call an op on subclasses ourselves, until it comes back to this mode.
    lowering = False
    #: Set while a communication op runs, whose own inner calls are not calls of the step.
    communicating = False


def _is_being_traced() -> bool:
    """Return whether a compiler or an export is tracing.

    A lazily compiled backward, or an export, runs its collectives on fakes under our mode.
    """
    return fake_mode_is_on() and (is_compiling() or torch.compiler.is_exporting())


class WatchingMode(LocalMode):
    def __init__(self, stream: Stream, waits: Waits) -> None:
        super().__init__()
        self.stream = stream
        self._waits = waits
        self._calls = CallReader(stream)
        self._modules = ModuleCalls(stream) if stream.is_heard(ModuleEntered) else None
        self._custom_ops = CustomOps(self, stream)
        self._current = _Current()
        self._journal_lock = threading.RLock()

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        stream = self.stream
        if (
            not stream.in_step
            or _is_being_traced()
            or (stream.is_later and op.namespace == "profiler")
        ):
            return op(*args, **kwargs)
        if self._modules:
            self._modules.announce()
        role = comm_ops.role_of(op)
        if role in (None, "unknown") and (
            kernel := self._custom_ops.kernel_to_run(op, args, kwargs)
        ):
            return self._custom_ops.run(op, kernel, args, kwargs)
        if role in ("unknown", "one-sided"):
            return self._run_unknown(op, args, kwargs, is_one_sided=role == "one-sided")
        if role not in (None, "local"):
            return self._communicate(
                op, args, kwargs, partial(op, *args, **kwargs), is_hidden=False
            )
        if op is READ_SCALAR:
            stream.emit(ValueRead(args[0]))
        result = op(*args, **kwargs)
        stream.emit(OpRan(op, args, kwargs, result))
        return result

    def _run_unknown(
        self, op: OpOverload, args: Args, kwargs: Kwargs, *, is_one_sided: bool
    ) -> object:
        """Run an op that takes a group, and report it unless it is understood.

        An op that takes a group is understood if its kernel makes calls that we do know.
        """
        calls = self.stream.notes.journal.collectives
        before = len(calls)
        try:
            result = op(*args, **kwargs)
        finally:
            if is_one_sided or len(calls) == before:
                why = "reaches into a peer's memory" if is_one_sided else "is not known to us"
                self.stream.report(
                    "unknown-collective", f"{op} {why}, so the schedule is incomplete"
                )
        self.stream.emit(OpRan(op, args, kwargs, result))
        return result

    def run_unseen(
        self, op: OpOverload, args: Args, kwargs: Kwargs, run: Callable[[], object]
    ) -> object:
        """Record a communication op that is on its way to the backend, unless this mode has seen
        it.
        """
        if self._current.communicating or not self.stream.in_step:
            return run()
        return self._communicate(op, args, kwargs, run, is_hidden=True)

    def _communicate(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        run: Callable[[], object],
        *,
        is_hidden: bool,
    ) -> object:
        stream, call = self.stream, None
        if stream.under_way.is_trial:
            raise Communicates
        if comm_ops.role_of(op) == "wait":
            self._waits.wait_for(operands(args, kwargs))
        else:
            stream.take_turn(comm_ops.group_of(comm_ops.bind(op, args, kwargs)).group_name)
            with self._journal_lock:
                stream.emit(call := self._calls.read(op, args, kwargs, is_hidden=is_hidden))
        outer, self._current.communicating = self._current.communicating, True
        try:
            result = run()
        finally:
            self._current.communicating = outer
        stream.emit(CallReturned(call, result) if call else OpRan(op, args, kwargs, result))
        return result

    def run_wrapped(
        self, op: OpOverload | HigherOrderOperator, args: Args, kwargs: Kwargs
    ) -> object:
        if self._current.lowering or not self.stream.in_step:
            self._current.lowering = False
            return NotImplemented
        tensors = operands(args, kwargs)
        self.stream.emit(SubclassOp(op, tensors))
        if not self.stream.wants_subclass_results:
            return NotImplemented
        self._current.lowering = True
        with self:
            result = op(*args, **kwargs)
        self.stream.emit(SubclassOpRan(tensors, result))
        return result

    def run_higher_order(self, op: HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
        stream, tensors = self.stream, operands(args, kwargs)
        if stream.in_step:
            stream.emit(TensorsConsumed(tensors))
        result = run_higher_order(self, stream, op, args, kwargs)
        if stream.in_step and not fake_mode_is_on():
            stream.emit(HigherOrderRan(op, tensors, result))
        return result
