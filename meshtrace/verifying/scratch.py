"""Tensors that a step writes to, and that are neither weights nor buffers nor results.

A DTensor says what it holds as a whole, so it must be right. A plain tensor may be a rank's own,
as the buffer of a collective is: it is compared, and a difference is only a warning.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from meshtrace.capture.declared_step import named_leaves
from meshtrace.verifying.compare import Expected, compare
from meshtrace.verifying.gradients import is_same
from meshtrace.verifying.pairing import Pairing
from meshtrace.verifying.parts import Part, has_values, reduced
from meshtrace.verifying.quantities import Difference, Gap, Quantity, Tolerance
from meshtrace.verifying.records import Record, Whole

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def attributes_of(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, object]]:
    """Yield what modules hold besides their parameters, buffers and children."""
    for path, module in modules:
        for name, value in list(vars(module).items()):
            if name not in _OF_EVERY_MODULE and isinstance(
                value, torch.Tensor | list | tuple | dict
            ):
                yield from named_leaves(f"{path}.{name}".lstrip("."), value)


def scratch_among(
    named: Iterable[tuple[str, object]], others: Iterable[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the tensors that take no gradient, each once, without the ``others``."""
    seen, found = set(map(id, others)), {}
    for name, value in named:
        if type(value) in (torch.Tensor, DTensor) and id(value) not in seen:
            assert isinstance(value, torch.Tensor)
            seen.add(id(value))
            if has_values(value) and not (value.requires_grad or value.is_quantized):
                found[name] = value
    return found


def pair_scratch(
    records: Sequence[Record], whole: Whole, expected: Mapping[Quantity, Expected], given: Tolerance
) -> Pairing:
    """Pair those that must be right or are, and make a gap of each other one."""
    pairing, mixed = Pairing(), any(record.is_mixed for record in records)
    sides = (*(record.values for record in records), whole.values)
    for quantity in dict.fromkeys(q for side in sides for q in side if q.kind == "scratch"):
        name, theirs = quantity.name, expected.get(quantity)
        ours = {
            n: each.values[quantity] for n, each in enumerate(records) if quantity in each.values
        }
        we_wrote = any(_has_changed(records[rank], quantity) for rank in ours)
        if not (we_wrote or (ours and theirs and _has_changed(whole, quantity))):
            continue
        if theirs is None:
            pairing.gaps.append(Gap("no namesake", name))
            continue
        parts = {rank: reduced(ours, rank) for rank in ours}
        shape = whole.values[quantity].shape
        is_declared = all(each.home is not None and each.shape == shape for each in ours.values())
        if is_declared and (we_wrote or name in whole.written_in_place):
            pairing.held[quantity] = dict(parts)
        elif found := _difference(parts, theirs, given, mixed):
            pairing.gaps.append(Gap("scratch", name, found))
        else:
            pairing.has_compared = True
    return pairing


def _has_changed(side: Record | Whole, quantity: Quantity) -> bool:
    if (start := side.starts.get(quantity.name)) is None:
        return True
    pair = (start.value, side.values[quantity])
    return not is_same(*(each.values if isinstance(each, Part) else each for each in pair))


def _difference(
    parts: Mapping[int, Part], theirs: Expected, given: Tolerance, mixed: bool
) -> tuple[int, Difference] | None:
    """Return a rank and how it differs, unless the ranks hold the whole or each a chunk of it."""
    found = ((rank, compare(part, theirs, given, mixed=mixed)) for rank, part in parts.items())
    first = next(((rank, each) for rank, each in found if each), None)
    assert isinstance(theirs.value, torch.Tensor)
    whole, own = theirs.value.shape, next(iter(parts.values())).shape
    dims = [dim for dim, (a, b) in enumerate(zip(own, whole, strict=False)) if a != b]
    if first is None or len(own) != len(whole) or len(dims) != 1 or not own.numel():
        return first
    chunks = torch.arange(whole.numel()).view(whole).split(own[dims[0]], dims[0])
    fits = [
        [
            not compare(Part(part.values, whole, chunk), theirs, given, mixed=mixed)
            for chunk in chunks
        ]
        for part in parts.values()
    ]
    return None if all(map(any, fits)) and all(map(any, zip(*fits, strict=True))) else first
