"""Collectives whose result nothing reads, and those that send a value a second time.

Eager code is followed op by op, by storage; a compiled graph is read as a whole. Both err towards
silence: any arithmetic on a result counts as a use, even if that arithmetic is itself thrown away.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from meshtrace._compat.patching import patch
from meshtrace.ir.journal import Entry, Journal
from meshtrace.tracing.capture import comm_ops
from meshtrace.tracing.capture.mode import operands
from meshtrace.tracing.capture.waits import storage_of

#: With the others, some members rightly have no use for the result.
JUDGED = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")
_MOVING = ("cat", "clone", "_to_copy", "constant_pad_nd", "_unsafe_view", "split_with_sizes_copy")


@cache
def _moves(op: Any) -> bool:
    """Whether an op passes its input's data on, and makes nothing of it."""
    if op is operator.getitem:
        return True
    return isinstance(op, torch._ops.OpOverload) and (
        op.is_view
        or op._opname in _MOVING
        or comm_ops.role_of(op) == "wait"
        or op._opname == "_wrap_tensor_autograd"
    )


@cache
def _written_arguments(op: Any) -> tuple[str, ...]:
    formals = op._schema.arguments
    return tuple(each.name for each in formals if each.alias_info and each.alias_info.is_write)


def _reads_only_shape(op: Any) -> bool:
    return bool(op._opname.endswith("_like") or op._opname.startswith(("new_", "sym_", "is_")))


class EagerWaste:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        #: The collectives whose result a storage holds, while nothing has read them.
        self._holding: dict[StorageWeakRef, set[int]] = {}
        self._unread: set[int] = set()
        self._sent: dict[StorageWeakRef, dict[Hashable, int]] = {}

    def watching(self) -> AbstractContextManager[None]:
        """Printing a fake tensor reads it, as far as the user is concerned, but runs no op."""

        def wrap(original: Callable[..., str]) -> Callable[..., str]:
            @torch._disable_dynamo
            def __repr__(tensor: torch.Tensor, **options: Any) -> str:
                self.read([tensor])
                return original(tensor, **options)

            return __repr__

        return patch("printed-fakes", FakeTensor, "__repr__", wrap)

    def read(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self._unread else ():
            if tensor.layout is torch.strided:
                self._unread -= self._holding.pop(storage_of(tensor), set())

    def see_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        written: list[torch.Tensor] = []
        if names := _written_arguments(op):
            bound = comm_ops.bind(op, args, kwargs)
            written = operands([bound.get(name) for name in names], {})
            self.overwrite(written)
        if not self._unread or _reads_only_shape(op):
            return
        inputs = [t for t in operands(args, kwargs) if not any(t is each for each in written)]
        if not _moves(op) or written:
            self.read(inputs)
        elif held := set().union(
            *(self._holding.get(storage_of(t), ()) for t in inputs if t.layout is torch.strided)
        ):
            for tensor in comm_ops.tensors_in(result):
                self._holding.setdefault(storage_of(getattr(tensor, "elem", tensor)), set()).update(
                    held
                )

    def overwrite(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self._sent else ():
            if tensor.layout is torch.strided:
                self._sent.pop(storage_of(tensor), None)

    def earlier_send(self, tensor: torch.Tensor, how: Hashable, index: int) -> int | None:
        """The call that has sent this very value in this way before."""
        view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        first = self._sent.setdefault(storage_of(tensor), {}).setdefault((str(view), how), index)
        return None if first == index else first

    def produced(self, index: int, tensors: Iterable[torch.Tensor]) -> None:
        self._unread.add(index)
        for tensor in tensors:
            self._holding.setdefault(storage_of(tensor), set()).add(index)

    def finish(self) -> None:
        """What is still alive has left the step: as an output, a gradient or state."""
        for storage, indices in self._holding.items():
            if not storage.expired():
                self._unread -= indices
        for index in sorted(self._unread):
            self.journal.add(Entry(unused=index))


def unused_nodes(graph: fx.Graph) -> set[fx.Node]:
    used: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in used or not _moves(node.target):
            used.update(node.all_input_nodes)
    return {
        node for node in graph.nodes if node not in used and comm_ops.role_of(node.target) in JUDGED
    }


def repeated_nodes(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each collective that repeats an earlier one, found by numbering equal values alike."""
    numbers: dict[fx.Node, fx.Node] = {}
    seen: dict[str, fx.Node] = {}
    repeats = {}
    for node in graph.nodes:
        numbers[node] = node
        judged = comm_ops.role_of(node.target) in JUDGED
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            seen.clear()
        elif node.target is torch.ops.aten.view.default and _keeps_shape(node):
            numbers[node] = numbers[node.args[0]]
        elif judged or _moves(node.target):
            key = f"{node.target}{fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)}"
            numbers[node] = seen.setdefault(key, node)
            if judged and numbers[node] is not node:
                repeats[node] = numbers[node]
    return repeats


def _keeps_shape(node: fx.Node) -> bool:
    before, after = (getattr(each.meta.get("val"), "shape", each) for each in (node.args[0], node))
    return str(before) == str(after)
