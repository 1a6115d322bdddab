"""Finding where the pieces of weights that were cut by hand lie in the reference's tensors.

Such a piece, as of an optimizer's float32 masters, has no placement. But it starts with the
values of the weights that it was cut from, and those give its place away.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from meshtrace.verifying.parts import Part
from meshtrace.verifying.quantities import Gap, Quantity, QuantityKind
from meshtrace.verifying.records import Record, Whole

#: A place is recognised by one value or, since 16-bit values recur, by so many in a row.
_RUN = 6
_MIXER = 0x2545F4914F6CDD1D
_NOWHERE = -1


class _Piece(NamedTuple):
    rank: int
    name: str


class Placed(NamedTuple):
    #: For each of the reference's quantities: what each rank has of it.
    held: dict[Quantity, dict[int, object]]
    gaps: list[Gap]
    #: The reference's tensors of which most values start like nothing in any piece.
    strangers: list[str]


def place_pieces(
    records: Sequence[Record], cut: Sequence[Collection[str]], whole: Whole, due: Sequence[Quantity]
) -> Placed:
    """Put the ranks' pieces together to the quantities that are ``due``.

    ``cut`` names each rank's pieces.
    """
    if not due:
        return Placed({}, [], [])
    wholes = {q.name: whole.starts[q.name].value for q in due}
    pieces = {
        _Piece(rank, name): _flat(records[rank].starts[name].value.values)
        for rank, names in enumerate(cut)
        for name in names
    }
    # The reference's tensors lie end to end, with a NaN after each that no run can cross.
    line = torch.cat([_with_gap(each) for each in wholes.values()])
    spans, end = {}, 0
    for name, tensor in wholes.items():
        spans[name] = range(end, end + tensor.numel())
        end = spans[name].stop + 1
    places = _in_rank_order(pieces, line, spans)
    places = _by_values(pieces, line) if places is None else places
    counts = _counts(places, line)
    is_doubtful = _doubtful(counts, line, spans)
    places = {piece: at.masked_fill(is_doubtful[at], _NOWHERE) for piece, at in places.items()}

    placed = Placed({}, [], [])
    for name, span in spans.items():
        values, is_lost = (each[span.start : span.stop] for each in (line, counts == 0))
        if (is_lost & (values != values.roll(1))).sum() > (values != values.roll(1)).sum() / 2:
            placed.strangers.append(name)
    for quantity in due:
        if isinstance(wanted := whole.values[quantity], torch.Tensor):
            held = dict(_parts_of(quantity, wanted, spans[quantity.name], places, records))
            placed.held[quantity] = held
            if quantity.kind.endswith("gradient") and (count := _left_out(wanted, held)):
                placed.gaps.append(Gap("pieces", quantity.name, (count, wanted.numel())))
    return placed


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.real if tensor.is_complex() else tensor).reshape(-1).float()


def _with_gap(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([_flat(tensor), torch.tensor([torch.nan])])


def _in_rank_order(
    pieces: Mapping[_Piece, torch.Tensor], line: torch.Tensor, spans: Mapping[str, range]
) -> dict[_Piece, torch.Tensor] | None:
    """Return the places if each tensor is its namesakes end to end, with padding after the last.

    This also finds the pieces of a constant tensor, such as a bias of zeros.
    """
    places, ends, has_proof = {}, {name: span.start for name, span in spans.items()}, False
    for piece, values in sorted(pieces.items()):
        if piece.name not in spans:
            return None
        start, stop = ends[piece.name], spans[piece.name].stop
        ends[piece.name] += len(values)
        own = line[min(start, stop) : min(ends[piece.name], stop)]
        if not torch.equal(values[: len(own)], own) or values[len(own) :].any():
            return None
        has_proof |= bool((own != own[:1]).any())
        numbers = torch.arange(start, ends[piece.name])
        places[piece] = numbers.masked_fill(numbers >= stop, _NOWHERE)
    return places if has_proof else None


def _by_values(
    pieces: Mapping[_Piece, torch.Tensor], line: torch.Tensor
) -> dict[_Piece, torch.Tensor]:
    """Place each run of values that occurs once, with its neighbours, and then each such value."""
    runs, singles = (_keys(line, length).sort() for length in (_RUN, 1))
    lengths, places = _stretch_lengths(line), {}
    for piece, values in pieces.items():
        is_varied = (values != 0) & (values != values.roll(-1))
        starts_a_run = torch.stack([is_varied.roll(-n) for n in range(_RUN)]).all(0)
        found = _filled(_looked_up(_keys(values, _RUN), *runs, starts_a_run), values, line)
        # Equal values are in place only if there are as many, or the piece ends among them.
        stretches = _stretches(values)
        is_inner = (stretches != stretches[:1]) & (stretches != stretches[-1:])
        found[is_inner & (_stretch_lengths(values) != lengths[found])] = _NOWHERE
        alone = _looked_up(_keys(values, 1), *singles, values != 0)
        places[piece] = torch.where(alone == _NOWHERE, found, alone)
    return places


def _looked_up(
    own: torch.Tensor, keys: torch.Tensor, places: torch.Tensor, is_telling: torch.Tensor
) -> torch.Tensor:
    """Return the place of each telling key that occurs once among the sorted ``keys``."""
    first, after = (torch.searchsorted(keys, own, right=right) for right in (False, True))
    found = places[first.clamp(max=len(keys) - 1)]
    return found.masked_fill((after - first != 1) | ~is_telling, _NOWHERE)


def _stretches(values: torch.Tensor) -> torch.Tensor:
    """Return a number for each value, which it shares with its equal neighbours."""
    return (values != values.roll(1)).cumsum(0)


def _stretch_lengths(values: torch.Tensor) -> torch.Tensor:
    stretches = _stretches(values)
    return stretches.bincount()[stretches]


def _keys(values: torch.Tensor, length: int) -> torch.Tensor:
    """Return a hash of the run that starts at each value."""
    padded = torch.cat([values, torch.full((length - 1,), torch.inf)])
    bits, keys = padded.view(torch.int32).long(), torch.zeros(len(values), dtype=torch.int64)
    for shift in range(length):
        keys = keys * _MIXER + bits[shift : shift + len(values)]
    return keys


def _filled(places: torch.Tensor, values: torch.Tensor, line: torch.Tensor) -> torch.Tensor:
    """Carry known places on in both directions, as far as the values go on agreeing."""
    last = len(line) - 1
    forwards = _carried(places, values, line)
    mirrored = torch.where(places == _NOWHERE, _NOWHERE, last - places).flip(0)
    backwards = _carried(mirrored, values.flip(0), line.flip(0)).flip(0)
    backwards = torch.where(backwards == _NOWHERE, _NOWHERE, last - backwards)
    is_disputed = (forwards != backwards) & (torch.minimum(forwards, backwards) != _NOWHERE)
    return torch.maximum(forwards, backwards).masked_fill(is_disputed, _NOWHERE)


def _carried(places: torch.Tensor, values: torch.Tensor, line: torch.Tensor) -> torch.Tensor:
    numbers = torch.arange(len(values))
    anchor = numbers.masked_fill(places == _NOWHERE, _NOWHERE).cummax(0).values
    guess = (places[anchor] + numbers - anchor).clamp(0, len(line) - 1)
    miss = numbers.masked_fill(line[guess] == values, _NOWHERE).cummax(0).values
    return guess.masked_fill(miss >= anchor, _NOWHERE)


def _counts(places: Mapping[_Piece, torch.Tensor], line: torch.Tensor) -> torch.Tensor:
    """Return how many pieces have each of the reference's elements."""
    found = torch.cat([torch.zeros(0, dtype=torch.int64), *places.values()])
    return found[found != _NOWHERE].bincount(minlength=len(line))


def _doubtful(counts: torch.Tensor, line: torch.Tensor, spans: Mapping[str, range]) -> torch.Tensor:
    """Return the elements for which an equal value, or padding, may have been mistaken.

    Such a mistake leaves them with more or fewer pieces than the rest of their tensor. In a stretch
    of equal values, it may have moved them all.
    """
    is_odd = torch.zeros(len(line), dtype=torch.bool)
    for span in spans.values():
        if (own := counts[span.start : span.stop]).any():
            is_odd[span.start : span.stop] = own != own[own > 0].median()
    stretches = _stretches(line)
    return torch.isin(stretches, stretches[is_odd])


def _parts_of(
    quantity: Quantity,
    wanted: torch.Tensor,
    span: range,
    places: Mapping[_Piece, torch.Tensor],
    records: Sequence[Record],
) -> Iterator[tuple[int, object]]:
    is_gradient = quantity.kind.endswith("gradient")
    kinds: tuple[QuantityKind, ...] = (
        ("gradient", "master gradient") if is_gradient else (quantity.kind,)
    )
    found: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for (rank, name), where in places.items():
        own = (records[rank].values.get(Quantity(kind, name, quantity.step)) for kind in kinds)
        part, is_inside = next(filter(None, own), None), (where >= span.start) & (where < span.stop)
        if part and not part.pending and part.values.numel() == len(where) and is_inside.any():
            found[rank].append((part.values.reshape(-1)[is_inside], where[is_inside] - span.start))
    for rank, stretches in found.items():
        values, where = map(torch.cat, zip(*stretches, strict=True))
        yield rank, Part(values.to(wanted.dtype), wanted.shape, where)


def _left_out(gradient: torch.Tensor, held: Mapping[int, object]) -> int:
    """Return how many elements no rank has. The reference's own padding does not count."""
    is_missing = gradient.reshape(-1) != 0
    for part in held.values():
        assert isinstance(part, Part)
        is_missing[part.places] = False
    return int(is_missing.sum())
