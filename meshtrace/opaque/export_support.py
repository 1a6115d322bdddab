"""Let torch.export take DTensors, and keep its result from giving silently wrong numbers."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram

from meshtrace._torch import patches
from meshtrace._torch.compiler import GetItemSource
from meshtrace._torch.dispatch import pytree
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.opaque.dtensor_ops import recording_dtensor_calls, refuse_backward
from meshtrace.opaque.dynamic_sizes import planning_without_guards
from meshtrace.opaque.lowering import (
    LOWERED,
    all_nodes,
    lower,
    placeholders,
    takes_or_gives_dtensors,
)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        refuse_backward()


def refuse_gradients(module: torch.nn.Module, args: object, output: object) -> object:
    """A forward hook after which a backward raises."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: _NoBackward.apply(t) if t.requires_grad else t, output
    )


class DistributedProgram(ExportedProgram):
    """An ExportedProgram that holds DTensors or collectives."""

    def module(self, *args: Any, **kwargs: Any) -> fx.GraphModule:
        module = super().module(*args, **kwargs)
        module.register_forward_hook(refuse_gradients)
        module.register_forward_pre_hook(self._check_placements, with_kwargs=True)
        return module

    def _check_placements(
        self, module: fx.GraphModule, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        ordered = {name: kwargs.get(name) for name in self.call_spec.in_spec.child(1).context}
        inputs = [node for spec, node in placeholders(self) if not spec.target]
        for node, given in zip(inputs, pytree.tree_leaves((args, ordered)), strict=False):
            was, now = (getattr(v, "placements", "no DTensor") for v in (node.meta["val"], given))
            if was != now:
                raise UsageError(f"the input {node.name} was exported with {was}, and has {now}")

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
        return decomposed


def _is_distributed(program: ExportedProgram) -> bool:
    return any(
        isinstance(node.meta.get("val"), DTensor)
        or getattr(node.target, "namespace", None) == "_c10d_functional"
        for node in all_nodes(program.graph_module)
    )


def _correcting_input_order(original: Callable[..., None]) -> Callable[..., None]:
    """Strict export numbers the graph's inputs as if no mesh stood between them."""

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
                program.__class__ = DistributedProgram
            return program

        return export

    return together(
        patches.EXPORT_INPUT_ORDER.applied(_correcting_input_order),
        patches.EXPORT_OPS.applied_at("_export_to_aten_ir_make_fx", recording),
        patches.EXPORT_GUARDS.applied(guarding),
    )
