"""Let torch.export take DTensors, and keep its result from giving silently wrong numbers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram

from meshtrace._torch import patches
from meshtrace._torch.compiler import GetItemSource
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.opaque.call_checks import TRAINING, InputCheck, restore_ties, training_of
from meshtrace.opaque.dtensor_ops import recording_dtensor_calls
from meshtrace.opaque.dynamic_sizes import planning_without_guards
from meshtrace.opaque.inference import refuse_gradients
from meshtrace.opaque.lowering import (
    LOWERED,
    all_nodes,
    lower,
    takes_or_gives_dtensors,
)


class DistributedProgram(ExportedProgram):
    """An ExportedProgram that holds DTensors or collectives."""

    def module(self, *args: Any, **kwargs: Any) -> fx.GraphModule:
        module = super().module(*args, **kwargs)
        if training := training_of(self):
            restore_ties(module, training)
            # Compiled, a function's forward that writes to its input would lose that gradient.
            if any(str(node.target) == "custom_backward" for node in all_nodes(module)):
                own_class: Any = type(module)
                own_class.forward = torch.compiler.disable(own_class.forward)
        else:
            module.register_forward_hook(refuse_gradients)
        module.register_forward_pre_hook(InputCheck(self), with_kwargs=True)
        return module

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        """Lower first: decomposing DTensor ops where they stand counts a partial sum twice."""
        if takes_or_gives_dtensors(self):
            raise UsageError(
                "this program takes or returns DTensors, and a decomposed one cannot. Use "
                "meshtrace.lower(program).run_decompositions(), which works on local shards."
            )
        decomposed = ExportedProgram.run_decompositions(lower(self), *args, **kwargs)
        decomposed.__class__ = DistributedProgram
        decomposed.graph_module.meta[LOWERED] = True
        decomposed.graph_module.meta.pop(TRAINING, None)
        return decomposed


def _is_distributed(program: ExportedProgram) -> bool:
    return any(
        isinstance(node.meta.get("val"), DTensor)
        or getattr(node.target, "namespace", None) == "_c10d_functional"
        for node in all_nodes(program.graph_module)
    )


def _drop_checks_of_dtensors(program: ExportedProgram) -> None:
    """Export puts a check before each ``to()``, and DTensor has no rule for that op."""
    for part in (
        each for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)
    ):
        for node in list(part.graph.nodes):
            is_a_check = str(node.target) == "aten._assert_tensor_metadata.default"
            if is_a_check and isinstance(node.all_input_nodes[0].meta.get("val"), DTensor):
                part.graph.erase_node(node)
        part.recompile()


def _correcting_input_order(original: Callable[..., None]) -> Callable[..., None]:
    """Correct the order of a graph's inputs.

    Strict export numbers the graph's inputs as if no mesh stood between them.
    """

    def __init__(
        self: object,
        module: fx.GraphModule,
        inputs: list[object],
        dims: object,
        order: dict[int, int],
        *rest: Any,
    ) -> None:
        nodes = module.graph.find_nodes(op="placeholder")
        input_sources = rest[2]
        for position, source in enumerate(input_sources.values()):
            if isinstance(source, GetItemSource) and order.get(source.index, position) != position:
                order[source.index] = position
                inputs[source.index] = nodes[position].meta["example_value"]
        original(self, module, inputs, dims, order, *rest)

    return __init__


def exporting_dtensors() -> AbstractContextManager[None]:
    def recording(original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def to_aten(*args: object, **kwargs: object) -> object:
            with recording_dtensor_calls():
                return original(*args, **kwargs)

        return to_aten

    def guarding(original: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
        @functools.wraps(original)
        def export(*args: object, **kwargs: object) -> ExportedProgram:
            with planning_without_guards():
                program = original(*args, **kwargs)
            if _is_distributed(program):
                _drop_checks_of_dtensors(program)
                program.__class__ = DistributedProgram
            return program

        return export

    return together(
        patches.EXPORT_INPUT_ORDER.applied(_correcting_input_order),
        patches.EXPORT_OPS.applied_at("_export_to_aten_ir_make_fx", recording),
        patches.EXPORT_GUARDS.applied(guarding),
    )
