"""The error ``invalid-call``: a call that its backend cannot run, whatever the other ranks do.

Fake peers accept anything, and real ones may hang or write past a buffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshtrace._torch import comm_ops
from meshtrace.capture.events import CallStarted
from meshtrace.capture.stream import Observer
from meshtrace.capture.symbols import constant_size
from meshtrace.graph_checks.hangs.nccl_refusals import refusal_of
from meshtrace.ir.collective import format_group

_ANY_SOURCE = "c10d::recv_any_source_"


class InvalidCalls(Observer):
    goes_on = True

    def on_call(self, event: CallStarted) -> None:
        first = event.collectives[0]
        members = self.stream.groups.span(event.group).size
        fault = _bad_position(event, members) or _bad_buffers(event, members)
        if fault := fault or refusal_of(event) or _bad_devices(event):
            self.stream.report("invalid-call", f"{first.kind} {format_group(first)} {fault}")


def _bad_devices(event: CallStarted) -> str | None:
    given = event.arguments
    tensors = (*comm_ops.input_tensors(given), *comm_ops.output_tensors(given))
    devices = sorted({str(each.device) for each in tensors if not each.is_meta})
    return f"has tensors on {' and '.join(devices)}" if len(devices) > 1 else None


def _bad_position(event: CallStarted, members: int) -> str | None:
    if event.op._schema.name == _ANY_SOURCE and event.collectives[0].backend != "gloo":
        return "receives from any rank, which NCCL cannot do. Give the call its src."
    for message in comm_ops.messages(event.op, event.arguments, members):
        for position in (message.root, message.peer):
            if position is not None and not 0 <= position < members:
                compiled = (
                    "\n  Compiled transfers take the peer's global rank for its position in the "
                    "group. Keep the call out of the graph, with torch.compiler.disable."
                )
                fault = f"names position {position} of a group of {members}"
                return fault + compiled * event.collectives[0].compiled
    return None


def _bad_buffers(event: CallStarted, members: int) -> str | None:
    kind, arguments = event.collectives[0].kind, event.arguments
    inputs, outputs = comm_ops.input_tensors(arguments), comm_ops.output_tensors(arguments)
    if event.op.namespace == "symm_mem" or None in map(_count, (*inputs, *outputs)):
        return None
    if kind in ("all_gather", "gather") and outputs:
        return _bad_whole(inputs, outputs, "output", members, event)
    if kind in ("reduce_scatter", "scatter") and inputs and outputs:
        return _bad_whole(outputs, inputs, "input", members, event)
    if kind == "reduce_scatter":
        return next(filter(None, (_bad_rows(each, (), "input", members) for each in inputs)), None)
    if kind == "all_to_all" and "input_split_sizes" in arguments:
        return _bad_splits(arguments, inputs, outputs, members)
    if kind == "all_to_all" and outputs and not len(inputs) == len(outputs) == members:
        return f"has {len(inputs)} inputs and {len(outputs)} outputs for {members} ranks"
    return None


def _count(tensor: torch.Tensor) -> int | None:
    return constant_size(tensor.numel())


def _bad_whole(
    parts: Sequence[torch.Tensor],
    wholes: Sequence[torch.Tensor],
    side: str,
    members: int,
    event: CallStarted,
) -> str | None:
    """Say what is wrong unless ``wholes`` holds one of ``parts`` for each rank, in one tensor or in
    a list.
    """
    if {tensor.dtype for tensor in parts} != {tensor.dtype for tensor in wholes}:
        return f"has {parts[0].dtype} on one side and {wholes[0].dtype} on the other"
    is_list = event.op._schema.name in comm_ops.WITH_A_TENSOR_FOR_EACH_RANK
    if len(wholes) != len(parts) * (members if is_list else 1):
        return f"has {len(wholes)} {side} tensors for {members} ranks"
    if event.collectives[0].root is not None and len({each.numel() for each in wholes}) > 1:
        return f"has {side} tensors of different sizes"
    if is_list and len(parts) == 1:
        # The others' tensors may have other sizes, which the agreement check compares.
        own, size = wholes[event.group.rank()].numel(), parts[0].numel()
        return None if own == size else f"has {size} values here, and an {side} for {own}"
    for part, whole in zip(parts, wholes, strict=True) if not is_list else ():
        if whole.numel() != part.numel() * members:
            needed = f"{members} ranks of {part.numel()} values need {part.numel() * members}"
            return f"has an {side} of {whole.numel()} values, where {needed}"
    return None


def _bad_splits(
    arguments: Mapping[str, Any],
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    members: int,
) -> str | None:
    faults = (
        _bad_rows(tensor, arguments[f"{side}_split_sizes"] or (), side, members)
        for side, tensors in (("input", inputs), ("output", outputs))
        for tensor in tensors
    )
    return next(filter(None, faults), None)


def _bad_rows(tensor: torch.Tensor, splits: Sequence[int], side: str, members: int) -> str | None:
    rows, sizes = constant_size((tensor.shape or (1,))[0]), list(map(constant_size, splits))
    if rows is None or None in sizes:
        return None
    if not splits:
        return (
            f"cannot divide the {rows} rows of its {side} by {members}" if rows % members else None
        )
    if len(splits) != members or sum(splits) != rows or min(splits) < 0:
        return f"splits the {rows} rows of its {side} as {sizes} among {members} ranks"
    return None
