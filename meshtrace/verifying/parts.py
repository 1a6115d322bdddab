"""A rank's part of a tensor, in a form that can be compared after the rank is gone."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy
import torch
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parameter import is_lazy

from meshtrace._torch.c10d import members_of
from meshtrace._torch.dispatch import disable_current_modes, local_part, without_torch_functions
from meshtrace._torch.dtensor import DTensorSpec, places_in_whole
from meshtrace.ir.lineage import Ranks

_REDUCTIONS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


def is_freed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's memory was taken away, as FSDP's gathered weights' is.

    Reading such a tensor kills the process.
    """
    with without_torch_functions():
        local = local_part(tensor)
        is_dense = local.layout is torch.strided and not local.is_nested
        return is_dense and local.numel() > 0 and not local.untyped_storage().nbytes()


def has_values(tensor: torch.Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta or tensor.is_nested or is_freed(tensor))


@dataclass(frozen=True)
class Part:
    values: torch.Tensor
    #: The shape of the whole, and where each value lies in it, if this is not the whole.
    shape: torch.Size
    places: torch.Tensor | None = None
    #: The reductions that are still due, each with the ranks that take part.
    pending: tuple[tuple[str, Ranks], ...] = ()
    #: The first rank of a DTensor's mesh.
    home: int | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """Copy a rank's part of a tensor. This runs no collective, and no observer sees it."""
        with disable_current_modes(), without_torch_functions(), torch.no_grad():
            values = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
            values = values.to_dense().to("cpu", copy=True)
            if not isinstance(tensor, DTensor):
                return cls(values, tensor.shape)
            mesh = tensor.device_mesh
            pending = tuple(
                (placement.reduce_op, members_of(mesh.get_group(dim)))
                for dim, placement in enumerate(tensor.placements)
                if isinstance(placement, Partial)
            )
            return cls(values, tensor.shape, _places(tensor._spec), pending, int(mesh.mesh.min()))

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.places is None else whole.reshape(-1)[self.places]


@functools.cache
def _places(spec: DTensorSpec) -> torch.Tensor:
    """Return where a shard's elements lie.

    It is cached, since the script may destroy its groups.
    """
    return places_in_whole(spec).cpu()


def reduced(parts: Mapping[int, Part], rank: int, done: int | None = None) -> Part:
    """Return a rank's part once its pending reductions, or so many of them, are done."""
    part = parts[rank]
    if not (done := len(part.pending) if done is None else done):
        return part
    how, members = part.pending[done - 1]
    values = [reduced(parts, member, done - 1).values for member in members if member in parts]
    return replace(part, values=_REDUCTIONS[how](torch.stack(values), 0), pending=())


def joined(parts: Mapping[int, Part]) -> torch.Tensor:
    """Return the whole tensor. Where ranks hold the same elements, the lowest one's count."""
    first = parts[min(parts)]
    whole = first.values.new_zeros(first.shape)
    for rank in sorted(parts, reverse=True):
        part = reduced(parts, rank)
        if part.places is None:
            whole = part.values
        else:
            whole.view(-1)[part.places] = part.values
    return whole


def kept(value: object) -> object:
    """Return a value in a form that another process can load, or NotImplemented if it has none."""
    if isinstance(value, numpy.ndarray | numpy.number) and value.dtype.kind in "biufc":
        value = torch.as_tensor(value, device="cpu")
    if isinstance(value, torch.Tensor):
        return NotImplemented if is_freed(value) else Part.of(value)
    return value if isinstance(value, bool | int | float | str | None) else NotImplemented
