"""The schedule of one rank: every collective that reaches the dispatcher, in order."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshtrace._compat.patching import together
from meshtrace._compat.version import format_version, torch_version
from meshtrace.ir import Cause, Collective, Finding, Graph, TensorType
from meshtrace.ir.journal import Entry, Journal
from meshtrace.ir.notation import format_call
from meshtrace.tracing.capture import comm_ops, hidden_calls
from meshtrace.tracing.capture.causes import cause_here, redistributed_tensor
from meshtrace.tracing.capture.comm_ops import Message, Shaped
from meshtrace.tracing.capture.groups import Groups
from meshtrace.tracing.capture.mesh_identity import WRONG_GROUP, MeshIdentity
from meshtrace.tracing.capture.mode import LocalMode, inside_shape_inference, operands
from meshtrace.tracing.capture.redistributes import around_redistributes
from meshtrace.tracing.capture.sites import (
    Site,
    Sites,
    in_backward,
    in_compiled_code,
    is_recomputing,
)
from meshtrace.tracing.capture.uneven import UnevenShards
from meshtrace.tracing.capture.waits import Waits, is_asynchronous
from meshtrace.tracing.capture.waste import JUDGED, EagerWaste
from meshtrace.tracing.rank_trace import RankTrace


@dataclass(frozen=True, slots=True)
class RunningNode:
    node: fx.Node
    site: Site
    #: What the graph tells of a node that is itself a collective.
    cause: Cause | None
    unused: bool
    #: The index of the collective that it repeats.
    repeats: int | None


class _Current(threading.local):
    #: The node of a compiled graph that is being run, if it may communicate.
    node: RunningNode | None = None
    #: Set while we call an op on DTensors ourselves, until it comes back to us.
    lowering = False


class Symbols:
    """Renames torch's size symbols by first use, as its own numbers are hashes of names."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def text(self, size: object) -> str:
        def rename(symbol: re.Match[str]) -> str:
            return self._names.setdefault(symbol[0], f"{symbol[1]}{len(self._names)}")

        text = re.sub(r"\b([su])\d+\b", rename, str(size)).replace(" ", "").replace(",", ";")
        return text if len(text) <= 200 and re.fullmatch(r"[\w*+/%();.-]+", text) else "?"


def known(size: Any) -> int | None:
    """A size's value if it is constant. Asking a SymInt in any other way would add a guard."""
    return size if isinstance(size, int) else size.node.maybe_as_int()


def _is_compiling() -> bool:
    """A lazily compiled backward, or an export, runs its collectives on fakes under our mode."""
    return inside_shape_inference() and (
        TracingContext.try_get() is not None or torch.compiler.is_exporting()
    )


class Recorder(LocalMode):
    def __init__(
        self, mesh: DeviceMesh, fallback_source: str | None, journal: Journal | None = None
    ) -> None:
        super().__init__()
        self.rank = dist.get_rank()
        self.groups = Groups(mesh)
        self.sites = Sites(fallback_source)
        self.current = _Current()
        self.meshes = MeshIdentity(mesh, self.sites, self.report)
        self.active = False
        self.journal = journal or Journal()
        self.waits = Waits(self.journal)
        #: Off where a job is only watched, or runs graphs that we cannot see into.
        self.waste: EagerWaste | None = None
        self.uneven = UnevenShards()
        self.graphs: list[Graph] = []
        #: Whether any op gave floats of 16 bits or fewer, as under autocast.
        self.mixed_precision = False
        self._symbols = Symbols()

    def installed(self) -> AbstractContextManager[None]:
        """Wider than ``recording``: some of what we must know happens while the step is built."""
        return together(self.meshes.watching(), around_redistributes(self._redistributing))

    def _redistributing(
        self, local: torch.Tensor, before: Any, after: Any, caller: FrameType
    ) -> AbstractContextManager[None]:
        self.uneven.see(before)
        self.uneven.see(after)
        if not self.active or TracingContext.try_get() is not None:
            return nullcontext()
        return self.meshes.redistributing(local, before.mesh)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.sites.marking_autograd_nodes(), self.waits.watching(), self:
            self.active = True
            try:
                yield
            finally:
                self.active = False
        self.waits.finish()
        if self.waste:
            self.waste.finish()
        self.journal.add(Entry(finished=True))

    def result(self) -> RankTrace:
        return RankTrace(
            torch=format_version(torch_version()),
            collectives=tuple(self.journal.collectives),
            graphs=tuple(self.graphs),
            findings=tuple(self.journal.findings),
            modules=self.sites.modules,
        )

    def site(self) -> Site:
        return self.current.node.site if self.current.node else self.sites.here()

    def report(self, code: str, message: str, source: str | None = None) -> None:
        if self.active:
            self.add_finding(code, message, source or self.site().source)

    def add_finding(self, code: str, message: str, source: str | None) -> None:
        # The journal has no rank in it, so that ranks that agree write the same.
        self.journal.add(Entry(finding=Finding.of(code, message, source=source)))

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.active or _is_compiling():
            return op(*args, **kwargs)
        role = comm_ops.role_of(op)
        if role in (None, "unknown") and hidden_calls.kernel_communicates(op):
            return hidden_calls.run_kernel(self, op, args, kwargs)
        if role in ("unknown", "one-sided"):
            why = "reaches into a peer's memory" if role == "one-sided" else "is not known to us"
            self.report("unknown-collective", f"{op} {why}, so the schedule is incomplete")
        elif comm_ops.communicates(op):
            return self._communicate(op, args, kwargs)
        elif role == "wait":
            self.waits.wait_for(operands(args, kwargs))
        elif op is torch.ops._c10d_functional._wrap_tensor_autograd.default:
            self.waits.wrapped(args[0])
        result = op(*args, **kwargs)
        if type(result) is torch.Tensor and result.dtype.is_floating_point:
            self.mixed_precision |= result.dtype.itemsize < 4
        if self.waste:
            self.waste.see_op(op, args, kwargs, result)
        return result

    def _communicate(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound = comm_ops.bind(op, args, kwargs)
        indices = self._note(op, bound)
        result = op(*args, **kwargs)
        if is_asynchronous(op, bound):
            self.waits.started(op, indices, result)
        if self.waste:
            inputs = comm_ops.input_tensors(bound)
            self.waste.read(inputs)
            outputs = comm_ops.output_tensors(bound) or (
                inputs if op.namespace == "c10d" else comm_ops.tensors_in(result)
            )
            self.waste.overwrite(outputs)
            call = self.journal.collectives[indices[0]]
            # Real values can be read behind the dispatcher's back, by tolist() or numpy().
            is_implicit = call.cause is not None and call.cause.kind == "implicit"
            visible = is_implicit or all(isinstance(tensor, FakeTensor) for tensor in outputs)
            if call.kind in JUDGED and visible and not self._in_aot_graph(op):
                self.waste.produced(indices[0], outputs)
        return result

    def _in_aot_graph(self, op: Any) -> bool:
        return self.current.node is not None and self.current.node.node.target is op

    def run_wrapped(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.current.lowering or not self.active:
            self.current.lowering = False
            return NotImplemented
        tensors = operands(args, kwargs)
        self.meshes.see_used(tensors)
        for tensor in tensors:
            if isinstance(tensor, DTensor):
                self.uneven.see(tensor._spec)
        if not self.meshes.has_rivals:
            return NotImplemented
        self.current.lowering = True
        with self:
            result = op(*args, **kwargs)
        self.meshes.see_result(tensors, result)
        return result

    def run_higher_order(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.waste:
            self.waste.read(operands(args, kwargs))
        return hidden_calls.run_higher_order(self, op, args, kwargs)

    def _note(self, op: Any, bound: Mapping[str, Any]) -> range:
        """Put a call in the journal, and return the indices of its collectives."""
        group = comm_ops.group_of(bound)
        span, site, calls = self.groups.span(group), self.site(), self.journal.collectives
        start, running = len(calls), self.current.node
        actual = traced = list(comm_ops.messages(op, bound, span.size))
        first = None
        if running and self._in_aot_graph(op):
            node = running.node
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
            traced = list(comm_ops.messages(op, comm_ops.bind(op, args, kwargs), span.size))
            cause, first = running.cause, running.repeats
        else:
            cause = cause_here()
            if (
                self.waste
                and actual[0].kind in JUDGED
                and len(inputs := comm_ops.input_tensors(bound)) == 1
            ):
                sent, step = redistributed_tensor() or (inputs[0], str(actual[0].splits))
                how = (actual[0].kind, actual[0].reduce, group.group_name, step)
                first = self.waste.earlier_send(getattr(sent, "elem", sent), how, start)
        if cause and in_backward() and is_recomputing():
            cause = msgspec.structs.replace(cause, recomputed=True)
        shared: dict[str, Any] = {
            "axes": span.axes,
            "ranks": span.ranks,
            "channel": span.channel,
            "phase": "backward" if in_backward() else "forward",
            "compiled": running is not None or in_compiled_code(),
            "module": site.module,
            "source": site.source,
            "cause": cause,
            "wait": None if is_asynchronous(op, bound) else 0,
            "unused": running is not None and running.unused,
            "repeats": None if first is None else start - first,
        }
        for message, symbolic in zip(actual, traced, strict=True):
            self.journal.add(Entry(call=self._collective(message, symbolic, shared)))
        if group.group_name in site.stale_groups | self.meshes.current.foreign:
            self.report("wrong-group", WRONG_GROUP.format(format_call(calls[-1])))
        return range(start, len(calls))

    def _collective(self, actual: Message, traced: Message, shared: dict[str, Any]) -> Collective:
        splits = None
        if actual.splits is not None:
            sent, received = (tuple(map(known, side)) for side in actual.splits)
            if None in sent + received or len({*sent, *received}) > 1:
                splits = (sent, received)
        return Collective(
            kind=actual.kind,
            reduce=actual.reduce,
            inputs=tuple(map(self._tensor_type, actual.inputs, traced.inputs)),
            outputs=tuple(map(self._tensor_type, actual.outputs, traced.outputs)),
            root=actual.root,
            peer=actual.peer,
            tag=actual.tag,
            splits=splits,
            **shared,
        )

    def _tensor_type(self, actual: Shaped, traced: Shaped) -> TensorType:
        values = tuple(map(known, actual.shape))
        shape = tuple(
            self._symbols.text(size) if value is None or known(size) is None else value
            for size, value in zip(traced.shape, values, strict=True)
        )
        dtype = str(actual.dtype).removeprefix("torch.")
        return TensorType(dtype, shape, None if shape == values else values)
