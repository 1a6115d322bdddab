"""Stopping a gloo rank that builds more weights than this machine has room for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from meshtrace.errors import NoRoom
from meshtrace.ir.cost import format_bytes
from meshtrace.tracing.plans import Plan

_ALLOCATION_FAILED = "DefaultCPUAllocator: "


@contextmanager
def limited_weights(room: int, plan: Plan) -> Iterator[None]:
    """Raise once the block's parameters take more than ``room`` bytes.

    A parameter is counted when its module registers it, before it is filled with values.
    """
    taken = 0
    remedy = (
        "Give the script a smaller model, or the command fewer ranks."
        if plan.mesh is None
        else "Use a smaller --mesh, or a program that builds a smaller model."
    )
    too_large = NoRoom(
        f"its weights take more than {format_bytes(room)}, which is all that this machine has "
        f"room for on each real rank. {remedy}"
    )

    def count(module: nn.Module, name: str, weight: torch.Tensor | None) -> None:
        nonlocal taken
        is_new = module._parameters.get(name) is None and not isinstance(weight, DTensor)
        if is_new and weight is not None and not nn.parameter.is_lazy(weight):
            taken += weight.nbytes
        if taken > room:
            raise too_large

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except RuntimeError as error:
        if _ALLOCATION_FAILED in str(error):
            raise too_large from None
        raise
