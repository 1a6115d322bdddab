"""Which tensors hold made-up values. A mark is on the storage, so views share it."""

from collections.abc import Iterable

import torch

from meshtrace._torch import frames
from meshtrace._torch.storages import is_blank
from meshtrace.machine.tensors.origins import Origin

#: The most elements of a tensor whose values are worth keeping.
MAX_FLOATS, MAX_INTEGERS = 1 << 20, 1 << 22
_ATTRIBUTE = "_meshtrace_origin"
#: Where two origins meet, the earlier kind describes the result.
_KINDS = ("value", "finite", "sign", "choice", "peers")


def is_float(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (MAX_FLOATS if is_float(tensor) else MAX_INTEGERS)


def origin_here(kind: str) -> Origin:
    return Origin(kind, frames.user_line())  # type: ignore[arg-type]


def strongest(origins: Iterable[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda each: _KINDS.index(each.kind), default=None)


def origin_of(tensors: Iterable[torch.Tensor]) -> Origin | None:
    dense = (tensor for tensor in tensors if tensor.layout is torch.strided)
    return strongest(getattr(tensor.untyped_storage(), _ATTRIBUTE, None) for tensor in dense)


def mark(tensor: torch.Tensor, origin: Origin | None) -> None:
    if tensor.layout is torch.strided:
        setattr(tensor.untyped_storage(), _ATTRIBUTE, origin)


def mark_overwritten(tensor: torch.Tensor, origin: Origin | None) -> None:
    """Mark a tensor that was overwritten.

    The storage keeps its mark unless the tensor is all of it.
    """
    is_whole = tensor.layout is torch.strided and tensor.nbytes >= tensor.untyped_storage().nbytes()
    mark(tensor, origin if is_whole else strongest([origin, origin_of([tensor])]))


def stands_for_weights(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is blank, or is a small one of floats whose values are made up."""
    return is_blank(tensor) or (is_float(tensor) and bool(origin_of([tensor])))
