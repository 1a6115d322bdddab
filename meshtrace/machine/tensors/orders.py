"""Stand-ins for an order of millions of samples, which would take too much memory to compute.

With zeros in its place, every rank would train on sample 0 in every step. So a blank order keeps a
rule that gives the index at each position, and that follows from the generator as a shuffle does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from meshtrace._torch.comm_ops import bind, tensors_in
from meshtrace._torch.dispatch import OpOverload, generator_of
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace._torch.storages import has_data, is_blank
from meshtrace.machine.gpu import draws
from meshtrace.machine.tensors.marks import MAX_FLOATS

aten = torch.ops.aten
#: A shuffle of up to so many samples is computed.
MAX_SHUFFLED = 1 << 24
_ATTRIBUTE = "_meshtrace_order"
_INDICES = (torch.int32, torch.int64)
_DRAWING = {aten.randperm, aten.randint, aten.rand, aten.multinomial}
_REARRANGING = {
    *(aten.cat, aten.clone, aten._to_copy, aten.repeat, aten.flip, aten.roll),
    *(aten.index, aten.index_select, aten.gather),
}
_ORDERING = {*_DRAWING, *_REARRANGING, aten.arange, aten.sort, aten.add}
#: A list repeats after so many indices. It is a prime, so that no two ranks' shares are in phase.
_PERIOD = 1_048_573
#: A step times a position must fit an int64.
_MAX_STEP = 1 << 24


class _Order(NamedTuple):
    """Position ``p`` holds ``low + (first + step * p) % span``."""

    low: int
    span: int
    first: int = 0
    step: int = 1

    def shuffled(self, seed: int) -> "_Order":
        step, first = divmod(seed, self.span)
        step %= min(self.span, _MAX_STEP)
        while math.gcd(step, self.span) != 1:
            step += 1
        return self._replace(first=first, step=step)


def note(op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
    """Give an op's blank result a rule, if it holds indices of more than 2²⁰ samples."""
    if op.overloadpacket not in _ORDERING or not (made := tensors_in(result)):
        return
    # A random float is only the key by which a sort shuffles.
    is_due = made[-1].dtype in _INDICES or (op.overloadpacket is aten.rand and made[0].dim() == 1)
    if not (is_due and is_blank(made[-1]) and made[-1].layout is torch.strided):
        return
    order = _order_made_by(op, args, kwargs, made[-1])
    if order is None or order.span <= MAX_FLOATS:
        return
    if op.overloadpacket in _DRAWING and (own := generator_of(op, args, kwargs, made[-1].device)):
        order = order.shuffled(int(torch.randint(1 << 62, (), generator=draws.draw_from(own))))
    setattr(made[-1].untyped_storage(), _ATTRIBUTE, order)


def forget(written: Sequence[torch.Tensor]) -> None:
    for each in written:
        if each.dtype in _INDICES and _order_of(each):
            delattr(each.untyped_storage(), _ATTRIBUTE)


def _order_made_by(op: OpOverload, args: Args, kwargs: Kwargs, made: torch.Tensor) -> _Order | None:
    packet, given = op.overloadpacket, bind(op, args, kwargs)
    if packet is aten.arange:
        step = int(given.get("step", 1))
        return _Order(int(given.get("start", 0)), step * len(made), step=step)
    if packet is aten.randint:
        return _Order(given.get("low", 0), given["high"] - given.get("low", 0))
    if packet in (aten.randperm, aten.rand):
        return _Order(0, len(made))
    source, *others = operands(args, kwargs)
    if packet in (aten.multinomial, aten.sort):
        is_shuffled = packet is aten.sort and source.is_floating_point() and _order_of(source)
        return (is_shuffled or _Order(0, len(source))) if source.dim() == 1 else None
    if made.numel() <= MAX_FLOATS or not source.numel() or source.dtype not in _INDICES:
        return None
    if packet is aten.add:
        order, shift = _order_of(source), given["other"] * given["alpha"] if not others else None
        return order._replace(low=order.low + shift) if order and shift is not None else None
    if (order := _order_of(source)) is None and has_data(source):
        low, high = map(int, source.aminmax())
        order = _Order(low, high - low + 1)
    if order is None or order.span <= MAX_FLOATS:
        return None
    firsts = (_first_of(each) for each in (source, *others) if each.dtype in _INDICES)
    return order.shuffled(abs(hash(tuple(firsts))))


def _first_of(indices: torch.Tensor) -> int:
    if not indices.numel():
        return 0
    first = indices.as_strided((), ())
    return int(first if has_data(first) else values_of(first) if is_known(first) else 0)


def _order_of(tensor: torch.Tensor) -> _Order | None:
    is_dense = tensor.layout is torch.strided
    return getattr(tensor.untyped_storage(), _ATTRIBUTE, None) if is_dense else None


def is_known(tensor: torch.Tensor) -> bool:
    """Return whether a blank tensor is an order, or a view of one."""
    return tensor.dtype in _INDICES and _order_of(tensor) is not None


def picks_from_one(op: OpOverload, blanks: Sequence[torch.Tensor]) -> bool:
    """Return whether an op only rearranges a few indices, such as those of one batch."""
    are_few = all(is_known(each) and each.numel() <= MAX_FLOATS for each in blanks)
    return op.overloadpacket in _REARRANGING and bool(blanks) and are_few


def values_of(view: torch.Tensor) -> torch.Tensor:
    order = _order_of(view)
    assert order is not None
    places = torch.tensor(view.storage_offset(), device="cpu")
    for size, stride in zip(view.shape, view.stride(), strict=True):
        along = torch.arange(size, device="cpu").mul_(stride)
        places = places.unsqueeze(-1) + along if places.dim() else along.add_(places)
    places.mul_(order.step).add_(order.first).remainder_(order.span).add_(order.low)
    return places.to(view.device, view.dtype)


def is_too_long_to_list(view: torch.Tensor) -> bool:
    return view.dim() == 1 and len(view) > MAX_SHUFFLED and is_known(view)


def as_list(indices: torch.Tensor) -> list[int]:
    """Return a list of indices that repeats its first million, which takes a fifth the memory."""
    period: list[int] = torch.Tensor.__base__.tolist(indices[:_PERIOD])  # type: ignore[union-attr]
    repeated = period * math.ceil(len(indices) / _PERIOD)
    del repeated[len(indices) :]
    return repeated
