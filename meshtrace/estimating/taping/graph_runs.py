"""One run of a compiled graph, written on the tape by its plan and not by the ops that ran.

A rank runs only the graph's communication, on blank tensors. Which inputs the graph was the last
to hold shows only once it has returned, so the whole run is written then.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import fx

from meshtrace._torch.comm_ops import communicates
from meshtrace.estimating.taping import host_costs
from meshtrace.estimating.taping.buffers import Buffer, Buffers
from meshtrace.estimating.taping.graph_plans import GraphPlan
from meshtrace.estimating.taping.tape import Place, TapeEntry, Tokens, Work
from meshtrace.estimating.taping.writer import Writer


class GraphRun:
    def __init__(
        self,
        plan: GraphPlan,
        inputs: Sequence[object],
        buffers: Buffers,
        *,
        place_of: Callable[[fx.Node], Place],
        here: Callable[[], Place],
    ) -> None:
        self._plan, self._buffers, self._place_of = plan, buffers, place_of
        self._held: dict[Hashable, list[Buffer]] = defaultdict(list)
        #: The starts of collectives and the waits for them, by the name of their node.
        self.entries: dict[str, list[TapeEntry]] = defaultdict(list)
        for key, value in zip(plan.inputs, inputs, strict=True):
            if isinstance(value, torch.Tensor) and (buffer := buffers.see(value, here)):
                self._hold(key, buffer)

    def _hold(self, key: Hashable, buffer: Buffer) -> None:
        buffer.holders += 1
        self._held[key].append(buffer)

    def write(
        self, outputs: Sequence[object], writer: Writer, run: Callable[[Work, Place, int], None]
    ) -> None:
        """``run`` writes a kernel, and is also given the bytes of its workspace."""
        buffers, write = self._buffers, writer.write
        writer.launch += host_costs.GRAPH
        for stage in self._plan.stages:
            if stage.made or stage.work or stage.tokens:
                place = self._place_of(stage.node)
                is_received = communicates(stage.node.target)
                for key, size in stage.made.items():
                    use = "communication" if is_received else "activations"
                    self._hold(key, buffers.allocate(size, place, use))  # type: ignore[arg-type]
                if stage.tokens:
                    write(Tokens(*stage.tokens, place, has_gradient=True))
                if stage.work:
                    writer.launch += host_costs.COMPILED_KERNEL
                    run(stage.work, place, stage.workspace)
            for entry in self.entries.pop(stage.node.name, ()):
                write(entry)
            for key in stage.spent:
                for buffer in self._held.pop(key, ()):
                    buffers.release(buffer)
        for entry in (entry for entries in self.entries.values() for entry in entries):
            write(entry)  # These are of a subgraph's nodes.
        for key, value in zip(self._plan.outputs, outputs, strict=True):
            if isinstance(value, torch.Tensor) and self._held.get(key):
                buffers.bind(value, self._held[key][0])
        for buffer in (buffer for held in self._held.values() for buffer in held):
            buffers.release(buffer)
