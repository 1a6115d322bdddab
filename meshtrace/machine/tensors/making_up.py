"""What an op with blank operands leaves in tensors that have values, and in its generator."""

import contextlib
from typing import Any

import torch

from meshtrace._torch.dispatch import (
    CAST,
    OpOverload,
    generator_of,
    tree_map_only,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs
from meshtrace._torch.storages import has_data, is_blank, is_blank_storage, mark_blank
from meshtrace.machine.gpu import draws
from meshtrace.machine.tensors import marks, orders, stand_ins
from meshtrace.machine.tensors.marks import is_float, is_small

aten = torch.ops.aten


def advance_generator(op: OpOverload, args: Args, kwargs: Kwargs, device: torch.device) -> None:
    """Show in the generator's state a draw whose numbers are not computed."""
    if (generator := generator_of(op, args, kwargs, device)) is not None:
        draws.advance(generator)


def on_stand_ins(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    def with_values(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if has_data(tensor) else stand_ins.operand_of(op, tensor)

    args, kwargs = tree_map_only(torch.Tensor, with_values, (args, kwargs))
    return op(*args, **kwargs)


def with_integers(op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> object:
    kind = "choice" if stand_ins.is_choice(op) else stand_ins.kind_of_test(op, args) or "value"
    origin, values = marks.origin_here(kind), None
    if torch.Tag.pointwise in op.tags or op is CAST:
        with contextlib.suppress(RuntimeError):
            values = on_stand_ins(op, args, kwargs)

    def with_values(blank: torch.Tensor) -> torch.Tensor:
        if is_float(blank) or not is_small(blank) or not is_blank(blank):
            return blank
        layout = (blank.shape, blank.stride())
        tensor = torch.empty_strided(*layout, dtype=blank.dtype, device=blank.device)
        if kind == "choice":
            tensor.copy_(stand_ins.balanced_choice(op, args, kwargs, tensor))
        elif isinstance(values, torch.Tensor):
            tensor.copy_(values)
        elif tensor.is_cpu:
            tensor.fill_(0)
        marks.mark(tensor, origin)
        return tensor

    return tree_map_only(torch.Tensor, with_values, result)


def write(op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
    """Fill the tensors with values that an op with blank operands writes to.

    They get what the op would make of the stand-ins. Large floats turn blank instead, and so does
    the copy of a blank storage, which arrives as bytes.
    """
    written = written_tensors(op, args, kwargs)
    orders.forget(written)
    if not (known := [tensor for tensor in written if has_data(tensor)]):
        return
    if op is aten.copy_.default and args[0].dtype is args[1].dtype is torch.uint8:
        storages = [each.untyped_storage() for each in args[:2]]
        if is_blank_storage(storages[1]) and storages[0].nbytes() == args[0].numel():
            mark_blank(storages[0])
            return
    is_done = False
    if len(known) == len(written) and all(map(is_small, tensors)):
        with contextlib.suppress(RuntimeError, IndexError):
            on_stand_ins(op, args, kwargs)
            is_done = True
    origin = marks.origin_here("value")
    for tensor in known:
        if is_float(tensor) and not is_small(tensor) and tensor.layout is torch.strided:
            mark_blank(tensor.untyped_storage())
        elif not is_done:
            tensor.fill_(is_float(tensor))
        marks.mark(tensor, origin)
