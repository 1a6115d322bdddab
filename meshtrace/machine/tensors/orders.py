"""The order of a large data set: how much of it is computed, and what stands in beyond that.

With zeros in its place, every rank would train on sample 0 in every step.
"""

import math

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import OpOverload
from meshtrace._torch.storages import is_blank
from meshtrace.machine.gpu import draws
from meshtrace.machine.tensors.long_lists import LongList
from meshtrace.machine.tensors.marks import MAX_FLOATS, is_float, is_small

aten = torch.ops.aten
#: As a Python list, an order of so many samples takes each rank 1.3 GB.
_MAX_SAMPLES = 1 << 25
_FACTORIES = {aten.arange, aten.randint, aten.rand}
_ATTRIBUTE = "_meshtrace_shuffle"
#: A step times a position must fit an int64.
_MAX_STEP = 1 << 24


def is_worth_computing(result: torch.Tensor) -> bool:
    """Return whether a large tensor looks like indices, token ids or a weight for each sample."""
    has_the_form = result.is_cpu and (result.dim() == 1 or result.dtype is torch.int64)
    return has_the_form and result.numel() <= _MAX_SAMPLES and not frames.module_calls()


def is_worth_making(op: OpOverload, made: torch.Tensor) -> bool:
    if op.overloadpacket is aten.randperm:
        return made.numel() <= _MAX_SAMPLES
    return op.overloadpacket in _FACTORIES and is_worth_computing(made)


def are_weights_of_samples(tensor: torch.Tensor) -> bool:
    """Return whether it is a sampler's blank weights, for which equal ones are as good."""
    return is_blank(tensor) and not is_small(tensor) and is_worth_computing(tensor)


def shuffle(order: torch.Tensor, generator: torch.Generator) -> None:
    """Let a blank stand for a ``randperm``: position ``p`` holds ``(first + step * p) % size``."""
    seed = int(torch.randint(1 << 62, (), generator=draws.draw_from(generator)))
    step, first = divmod(seed, len(order))
    step %= _MAX_STEP
    while math.gcd(step, len(order)) != 1:
        step += 1
    setattr(order.untyped_storage(), _ATTRIBUTE, (first, step, len(order)))


def is_shuffled(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a blank that stands for a ``randperm``, or is a view of one."""
    is_index = tensor.layout is torch.strided and not is_float(tensor)
    return is_index and hasattr(tensor.untyped_storage(), _ATTRIBUTE)


def forget(written: list[torch.Tensor]) -> None:
    for each in filter(is_shuffled, written):
        delattr(each.untyped_storage(), _ATTRIBUTE)


def values_of(view: torch.Tensor) -> torch.Tensor:
    first, step, size = getattr(view.untyped_storage(), _ATTRIBUTE)
    places = torch.tensor(view.storage_offset(), device="cpu")
    for length, stride in zip(view.shape, view.stride(), strict=True):
        along = torch.arange(length, device="cpu").mul_(stride)
        places = places.unsqueeze(-1) + along if places.dim() else along.add_(places)
    return places.mul_(step).add_(first).remainder_(size).to(view.device, view.dtype)


def is_too_long_to_list(view: torch.Tensor) -> bool:
    return view.dim() == 1 and len(view) > _MAX_SAMPLES and is_shuffled(view)


def as_list(indices: torch.Tensor) -> LongList:
    return LongList.of(torch.Tensor.__base__.numpy(indices.cpu().long().contiguous()))  # type: ignore[union-attr]


def may_choose_samples(made_up: torch.Tensor) -> bool:
    """Return whether made-up values that Python reads look like an order, and have no rule."""
    if is_float(made_up) or made_up.layout is not torch.strided or is_shuffled(made_up):
        return False
    is_large = made_up.untyped_storage().nbytes() > MAX_FLOATS * made_up.itemsize
    return frames.is_loading() or (is_large and made_up.itemsize > 1 and not frames.module_calls())
