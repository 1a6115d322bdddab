"""The kernels and the temporaries of a compiled graph, read from its nodes once for all its runs.

Fusion follows Inductor in outline. An elementwise op or a reduction writes nothing unless a
library kernel, a collective or the graph's caller needs its result; whoever uses it reads its
sources instead.
"""

import operator
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from meshtrace._torch.comm_ops import role_of, tensors_in
from meshtrace._torch.dispatch import HigherOrderOperator, OpOverload, storage_of
from meshtrace.estimating.taping import op_work
from meshtrace.estimating.taping.kernel_costs import cost_of
from meshtrace.estimating.taping.sizes import concrete, with_symbols
from meshtrace.estimating.taping.tape import Work

#: Besides what torch tags as pointwise or as a reduction.
_FUSED = re.compile(
    r"_to_copy|convert_element_type|clone|copy|cat|constant_pad_nd|(full|zeros|ones)(_like)?"
    r"|scalar_tensor|iota|arange|embedding|gather|index|(slice|select)_(scatter|backward)|repeat"
    r"|flip|sum|mean|amax|amin|var_mean|prepare_softmax_online|(_log)?_softmax(_backward_data)?"
    r"|native_(layer_norm|dropout)(_backward)?|nll_loss_(for|back)ward|(silu|gelu)_backward"
    r"|inductor_(random|randint|force_stride_order)|_unsafe_(masked_)?index|rev|scatter|pow|div"
    r"|add|sub|mul|eq|ne|[gl][te]|any|avg_pool[23]d(_backward)?|_low_memory_max_pool_with_offsets"
)
#: Inductor stores a value that has several users once it is made of more reads than this.
_MOST_READS = 4


@dataclass
class Stage:
    """One node's turn. Buffers are known by the storages of the nodes' example values."""

    node: fx.Node
    made: dict[Hashable, int] = field(default_factory=dict)
    work: Work | None = None
    workspace: int = 0
    #: For an embedding: how many tokens it looks up, and among how many rows.
    tokens: tuple[int, int] | None = None
    #: The buffers, the graph's inputs among them, that no later node needs.
    spent: list[Hashable] = field(default_factory=list)


@dataclass(frozen=True)
class GraphPlan:
    inputs: list[Hashable | None]
    stages: list[Stage]
    outputs: list[Hashable | None]


def _tensors(node: object) -> list[torch.Tensor]:
    values = tensors_in(node.meta.get("val")) if isinstance(node, fx.Node) else []
    return [each for each in values if each.layout is torch.strided]


def _key(node: object) -> Hashable | None:
    return next(map(storage_of, _tensors(node)), None)


def _is_fused(node: fx.Node) -> bool:
    """Return whether Inductor would fuse a node. Inductor writes no kernels for complex numbers."""
    op = node.target
    if any(each.is_complex() for each in _tensors(node)):
        return False
    if not isinstance(op, OpOverload) or op._schema.is_mutable:
        return False
    tags = {tag.name for tag in op.tags}
    return bool(tags & {"pointwise", "reduction"} or _FUSED.fullmatch(op_work.name_of(op)))


def plan_of(graph: fx.Graph, symbols: Mapping[Any, int], *, fuses: bool) -> GraphPlan | None:
    """Return a graph's plan, or None if a size depends on data, so that only running the graph
    tells.
    """
    if any(free_unbacked_symbols(each) for node in graph.nodes for each in _tensors(node)):
        return None
    with with_symbols(symbols):
        return _Planner(graph, fuses=fuses).plan()


class _Planner:
    def __init__(self, graph: fx.Graph, *, fuses: bool) -> None:
        self.graph, self.fuses = graph, fuses
        self.keys: dict[Hashable, Hashable] = {}
        self.calls = [node for node in graph.nodes if node.op == "call_function"]
        for node in self.calls:
            if self.passes_on(node) and node.target is not operator.getitem:
                # An example value may have lost its tie to what it is a view of.
                source = self.key(_key(node.all_input_nodes[0])) if node.all_input_nodes else None
                self.keys |= {storage_of(each): source for each in _tensors(node) if source}
        #: For each value that is never stored, the stored ones that it is computed from.
        self.sources: dict[Hashable, dict[Hashable, int]] = {}

    def key(self, key: Hashable) -> Hashable:
        return self.keys.get(key, key)

    def passes_on(self, node: fx.Node) -> bool:
        op = node.target
        if not isinstance(op, OpOverload):
            return not isinstance(op, HigherOrderOperator)
        return op.is_view or op_work.name_of(op) == "_unsafe_view" or role_of(op) == "wait"

    def operands(self, node: fx.Node) -> dict[Hashable, int]:
        found: dict[Hashable, int] = {}
        for tensor in (each for given in node.all_input_nodes for each in _tensors(given)):
            key = self.key(storage_of(tensor))
            size = found.get(key, 0) + op_work.bytes_of(tensor)
            found[key] = min(size, concrete(tensor.untyped_storage().nbytes()))
        return found

    def plan(self) -> GraphPlan:
        output = self.graph.output_node()
        inputs = [_key(node) for node in self.graph.find_nodes(op="placeholder")]
        given = (*inputs, *(_key(node) for node in self.graph.nodes if node.op == "get_attr"))
        users = (n for n in self.calls if not (self.passes_on(n) or _is_fused(n)))
        needed = {key for node in (*users, output) for key in self.operands(node)}
        known, stages = set(given), []
        last_use: dict[Hashable, Stage] = {}
        fused_reads: set[Hashable] = set()
        for node in self.calls:
            stages.append(stage := Stage(node))
            reads = self.operands(node)
            tensors = [each for source in node.all_input_nodes for each in _tensors(source)]
            stage.tokens = op_work.tokens_of(node.target, tensors)
            for tensor in _tensors(node):
                if (key := self.key(storage_of(tensor))) not in known:
                    known.add(key)
                    stage.made[key] = concrete(tensor.untyped_storage().nbytes())
            if self.fuses and _is_fused(node) and stage.made:
                reads = self.fuse(stage, reads, needed)
                if stage.made:
                    # Neighbours that share their reads become one kernel.
                    fresh = sum(size for key, size in reads.items() if key not in fused_reads)
                    stage.work = Work(
                        fresh + sum(stage.made.values()), kind=op_work.kind_of(node.target)
                    )
                    fused_reads.update(reads, stage.made)
            elif not (self.passes_on(node) or op_work.runs_no_kernel(node.target)):
                args, kwargs = fx.node.map_arg(
                    (node.args, node.kwargs), lambda n: n.meta.get("val")
                )
                call = (node.target, args, kwargs, node.meta.get("val"))
                work, stage.workspace = cost_of(*call, op_work.work_of(*call))
                # Inductor pads the matrices of a product.
                stage.work = msgspec.structs.replace(work, alignment=16) if self.fuses else work
                fused_reads.clear()
            last_use |= dict.fromkeys((*reads, *stage.made), stage)
        outputs = [self.key(_key(node)) for node in output.args[0]]  # type: ignore[union-attr]
        for key in last_use.keys() - {*outputs}:
            last_use[key].spent.append(key)
        return GraphPlan(inputs, stages, outputs)

    def fuse(
        self, stage: Stage, operands: dict[Hashable, int], needed: set[Hashable]
    ) -> dict[Hashable, int]:
        """Return the stored values that the node reads.

        What it need not store leaves ``stage.made``.
        """
        reads: dict[Hashable, int] = {}
        for key, size in operands.items():
            reads |= self.sources.get(key, {key: size})
        largest = max(operands.values(), default=0)
        if op_work.is_look_up(stage.node.target):  # type: ignore[arg-type]
            reads = {key: min(size, *stage.made.values()) for key, size in reads.items()}
            largest = 0
        large_reads = sum(size * 8 > largest for size in reads.values())
        is_costly = large_reads > _MOST_READS and len(stage.node.users) > 1
        for key, size in list(stage.made.items()):
            is_reduced = size * 8 <= largest
            if not (key in needed or is_reduced or is_costly):
                self.sources[key] = reads
                del stage.made[key]
        return reads
