"""Arithmetic that keeps nothing of a tensor, as an update of an average with a decay of 0 does."""

import torch

from meshtrace.capture.events import OpRan

aten = torch.ops.aten
_WIPING = {("mul", 0): aten.zero_.default, ("lerp", 1): aten.copy_.default}


def as_overwrites(event: OpRan) -> list[OpRan]:
    """Return the ``zero_`` or ``copy_`` ops that do what this op does, or else the op itself."""
    name, (*operands, factor) = event.op._opname.removeprefix("_foreach_"), event.args or [None]
    if type(factor) not in (int, float) or (name.rstrip("_"), factor) not in _WIPING:
        return [event]
    lists = [each if isinstance(each, list | tuple) else [each] for each in operands]
    if not name.endswith("_"):
        lists[0] = event.result if isinstance(event.result, list | tuple) else [event.result]
    op = _WIPING[name.rstrip("_"), factor]
    return [OpRan(op, each, {}, each[0]) for each in zip(*lists, strict=True)]
