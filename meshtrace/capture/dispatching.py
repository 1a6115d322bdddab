"""The dispatch mode that turns every op of the step into events."""

import threading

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
from meshtrace.capture import hidden_calls
from meshtrace.capture.calls import CallReader
from meshtrace.capture.events import (
    CallReturned,
    ModuleEntered,
    OpRan,
    SubclassOp,
    SubclassOpRan,
    TensorsConsumed,
    ValueRead,
)
from meshtrace.capture.module_calls import ModuleCalls
from meshtrace.capture.stream import Stream
from meshtrace.capture.waits import Waits


class _Current(threading.local):
    #: Set while we call an op on subclasses ourselves, until it comes back to this mode.
    lowering = False


def _is_being_traced() -> bool:
    """A lazily compiled backward, or an export, runs its collectives on fakes under our mode."""
    return fake_mode_is_on() and (is_compiling() or torch.compiler.is_exporting())


class WatchingMode(LocalMode):
    def __init__(self, stream: Stream, waits: Waits) -> None:
        super().__init__()
        self.stream = stream
        self._waits = waits
        self._calls = CallReader(stream)
        self._modules = ModuleCalls(stream) if stream.is_heard(ModuleEntered) else None
        self._current = _Current()

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        stream = self.stream
        if not stream.in_step or _is_being_traced():
            return op(*args, **kwargs)
        if self._modules:
            self._modules.announce()
        role = comm_ops.role_of(op)
        if role in (None, "unknown") and hidden_calls.kernel_communicates(op):
            return hidden_calls.run_kernel(self, stream, op, args, kwargs)
        if role in ("unknown", "one-sided"):
            why = "reaches into a peer's memory" if role == "one-sided" else "is not known to us"
            stream.report("unknown-collective", f"{op} {why}, so the schedule is incomplete")
        elif comm_ops.communicates(op):
            stream.emit(call := self._calls.read(op, args, kwargs))
            result = op(*args, **kwargs)
            stream.emit(CallReturned(call, result))
            return result
        elif role == "wait":
            self._waits.wait_for(operands(args, kwargs))
        elif op is READ_SCALAR:
            stream.emit(ValueRead(args[0]))
        result = op(*args, **kwargs)
        stream.emit(OpRan(op, args, kwargs, result))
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
        if self.stream.in_step:
            self.stream.emit(TensorsConsumed(operands(args, kwargs)))
        return hidden_calls.run_higher_order(self, self.stream, op, args, kwargs)
