"""Collectives whose result nothing reads, and those that send a value a second time.

Eager code is followed op by op, by storage; a compiled graph is read as a whole. Both err towards
silence: any arithmetic on a result counts as a use, even if that arithmetic is itself thrown away.
"""

import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import (
    OpOverload,
    reads_only_shapes,
    storage_of,
    written_tensors,
)
from meshtrace._torch.modes import operands
from meshtrace._torch.storages import is_blank, is_freed
from meshtrace.capture.causes import redistribution_step
from meshtrace.capture.events import (
    CallReturned,
    CallsTakenBack,
    CallStarted,
    OpRan,
    TensorsConsumed,
    ValueRead,
)
from meshtrace.capture.stream import Observer, Stream
from meshtrace.ir import Collective
from meshtrace.ir.journal import JournalEntry

#: With the others, some members rightly have no use for the result.
_JUDGED = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")
_MOVING = ("cat", "clone", "_to_copy", "constant_pad_nd", "_unsafe_view", "split_with_sizes_copy")


@cache
def _moves(op: object) -> bool:
    """Whether an op passes its input's data on, and makes nothing of it."""
    if op is operator.getitem:
        return True
    return isinstance(op, OpOverload) and (
        op.is_view
        or op._opname in _MOVING
        or comm_ops.role_of(op) == "wait"
        or op._opname == "_wrap_tensor_autograd"
    )


@cache
def _writes_several_arguments(op: OpOverload) -> bool:
    return sum(each.is_write and not each.is_out for each in op._schema.arguments) > 1


@dataclass
class _GraphFacts:
    """By the names of nodes, since the graph that runs may be a pruned copy."""

    unused: set[str]
    repeats: dict[str, str]
    #: Where in the schedule each collective node last ran.
    indices: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: fx.Graph) -> "_GraphFacts":
        repeats = {later.name: first.name for later, first in _repeated_nodes(graph).items()}
        return cls({node.name for node in _unused_nodes(graph)}, repeats)


class Waste(Observer):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        #: The collectives whose result a storage holds, while nothing has read them.
        self._holding: dict[StorageWeakRef, set[int]] = {}
        self._unread: set[int] = set()
        #: For each storage and each way of sending it, the call that did so since its last change.
        self._sent: dict[StorageWeakRef, dict[Hashable, int]] = {}
        #: The gather whose result, or a copy of it, each storage holds.
        self._gathered: dict[StorageWeakRef, int] = {}
        self._graphs: dict[fx.Graph, _GraphFacts] = {}
        self._verdicts: list[JournalEntry] = []

    def on_value_read(self, event: ValueRead) -> None:
        self._read([event.tensor])

    def on_consumed(self, event: TensorsConsumed) -> None:
        self._read(event.tensors)

    def on_op(self, event: OpRan) -> None:
        op = event.op
        self._overwrite(written := written_tensors(op, event.args, event.kwargs))
        if self._gathered and _moves(op) and not op.is_view:
            moved = _storages(operands(event.args, event.kwargs))
            for index in {self._gathered[each] for each in moved if each in self._gathered}:
                results = (getattr(t, "elem", t) for t in comm_ops.tensors_in(event.result))
                self._gathered |= dict.fromkeys(_storages(results), index)
        if not self._unread or reads_only_shapes(op):
            return
        given = operands(event.args, event.kwargs)
        inputs = [tensor for tensor in given if not any(tensor is each for each in written)]
        if not _moves(op) or written:
            # A fused optimizer may write to the gradients that it reads.
            self._read(given if _writes_several_arguments(op) else inputs)
        elif held := set().union(*(self._holding.get(each, ()) for each in _storages(inputs))):
            for tensor in comm_ops.tensors_in(event.result):
                storage = storage_of(getattr(tensor, "elem", tensor))
                self._holding.setdefault(storage, set()).update(held)

    def on_call(self, event: CallStarted) -> None:
        index = event.indices[0]
        if event.is_hidden:
            return
        if event.node is None:
            first = self._earlier_send(event)
        elif (graph := event.node.aot_graph) is not None:
            if graph not in self._graphs:
                self._graphs[graph] = _GraphFacts.of(graph)
            facts, name = self._graphs[graph], event.node.node.name
            facts.indices[name] = index
            first = facts.indices.get(facts.repeats.get(name, ""), index)
            if name in facts.unused:
                self._verdicts.append(JournalEntry(unused=index))
        else:
            return
        if first != index:
            self._verdicts.append(JournalEntry(repeats=(index, first)))

    def on_return(self, event: CallReturned) -> None:
        call, collective = event.call, event.call.collectives[0]
        inputs = comm_ops.input_tensors(call.arguments)
        self._read(inputs)
        outputs = comm_ops.output_tensors(call.arguments) or (
            inputs if call.op.namespace == "c10d" else comm_ops.tensors_in(event.result)
        )
        self._overwrite(outputs)
        if collective.kind == "all_gather" and call.node is None:
            self._gathered = {key: n for key, n in self._gathered.items() if not key.expired()}
            self._gathered |= dict.fromkeys(_storages(outputs), call.indices[0])
        # Real values can be read with no op, as when a job saves them. A step hardly does that.
        is_implicit = collective.cause is not None and collective.cause.kind == "implicit"
        is_a_step = self.stream.groups.declared is not None and not self.stream.has_weights
        is_followed = is_implicit or all(map(is_blank, outputs)) or is_a_step
        # In an AOT graph the arithmetic that reads a result may be skipped.
        running = self.stream.under_way.node
        is_eager = call.node is None and (running is None or running.aot_graph is None)
        if collective.kind in _JUDGED and is_followed and is_eager and not call.is_hidden:
            self._unread.add(call.indices[0])
            for storage in _storages(outputs):
                self._holding.setdefault(storage, set()).add(call.indices[0])

    def on_taken_back(self, event: CallsTakenBack) -> None:
        self._unread = {index for index in self._unread if index < event.first}
        self._sent.clear()
        self._gathered.clear()
        self._verdicts = [
            each for each in self._verdicts if (each.repeats or [each.unused or 0])[0] < event.first
        ]

    def finish(self) -> None:
        # What is still alive has left the step: as an output, a gradient or state.
        for storage, indices in self._holding.items():
            if not storage.expired():
                self._unread -= indices
        for entry in (
            *self._verdicts,
            *(JournalEntry(unused=index) for index in sorted(self._unread)),
        ):
            self.stream.notes.journal.add(entry)

    def _read(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in _storages(tensors) if self._unread else ():
            self._unread -= self._holding.pop(storage, set())

    def _overwrite(self, tensors: Iterable[torch.Tensor]) -> None:
        for storage in _storages(tensors) if self._sent else ():
            self._sent.pop(storage, None)
            self._gathered.pop(storage, None)

    def _earlier_send(self, event: CallStarted) -> int:
        """Return the first call that sent this very value in this way, which may be this one."""
        call, inputs = event.collectives[0], comm_ops.input_tensors(event.arguments)
        if call.kind not in _JUDGED or len(inputs) != 1:
            return event.indices[0]
        # A redistribution may send a fresh copy, so it is told by the tensor that it started from.
        step = redistribution_step() if event.redistribution else None
        sent = event.redistribution.local if event.redistribution and step else inputs[0]
        sent = getattr(sent, "elem", sent)
        view = str((sent.storage_offset(), sent.shape, sent.stride(), sent.dtype))
        splits = str([event.arguments.get(f"{side}_split_sizes") for side in ("input", "output")])
        how = (view, call.kind, call.reduce, event.group.group_name, step or splits)
        ways = self._sent.setdefault(storage_of(sent), {})
        if how not in ways or (call.kind == "all_gather" and self._was_freed(ways[how], call)):
            ways[how] = event.indices[0]
        return ways[how]

    def _was_freed(self, index: int, again: Collective) -> bool:
        """Return whether a gather's result was freed to save memory, and so must be repeated.

        Within one pass over a module, DTensor's results go only because nothing has kept them.
        """
        first = self.stream.notes.journal.collectives[index]
        is_direct = again.cause is None or again.cause.kind == "direct"
        if not is_direct and first.phase == again.phase:
            return False
        return not any(n == index and not is_freed(key) for key, n in self._gathered.items())


def _storages(tensors: Iterable[torch.Tensor]) -> list[StorageWeakRef]:
    return [storage_of(tensor) for tensor in tensors if tensor.layout is torch.strided]


def _unused_nodes(graph: fx.Graph) -> set[fx.Node]:
    used: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in used or not _moves(node.target):
            used.update(node.all_input_nodes)
    return {
        node
        for node in graph.nodes
        if node not in used and comm_ops.role_of(node.target) in _JUDGED
    }


def _repeated_nodes(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Return each collective that repeats an earlier one, found by numbering equal values alike."""
    numbers: dict[fx.Node, fx.Node] = {}
    seen: dict[str, fx.Node] = {}
    repeats = {}
    for node in graph.nodes:
        numbers[node] = node
        judged = comm_ops.role_of(node.target) in _JUDGED
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            seen.clear()
        elif node.target is torch.ops.aten.view.default and _keeps_shape(node):
            numbers[node] = numbers[node.all_input_nodes[0]]
        elif judged or _moves(node.target):
            key = f"{node.target}{fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)}"
            numbers[node] = seen.setdefault(key, node)
            if judged and numbers[node] is not node:
                repeats[node] = numbers[node]
    return repeats


def _keeps_shape(node: fx.Node) -> bool:
    before, after = (
        getattr(each.meta.get("val"), "shape", each) for each in (node.all_input_nodes[0], node)
    )
    return str(before) == str(after)
