"""Which rank owns which element, and how a change of shape carries that over.

A mesh axis divides one dimension into three CuTe modes, (split, mesh, rest), of which the middle
one is the rank's coordinate. Shard has a split of 1; a strided shard has more. Each axis divides
what the axes before it left. A view keeps the row-major order of the elements, so it needs no
communication exactly when each mesh mode lands, at the same stride, inside one output dimension.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import guard_or_false as known

#: A size may also be a SymInt, which torch's own annotations write as int.
Size = int
Shape = tuple[Size, ...]


class Cut(NamedTuple):
    """``dim`` is chunked into ``split`` pieces, and each piece is chunked over a mesh axis."""

    dim: int
    split: Size = 1


# One entry a mesh axis; None where the axis divides nothing.
Layout = tuple[Cut | None, ...]
# The local shapes of one rank, before and after the view.
_Block = tuple[Shape, Shape]


def route(layout: Layout, mesh: Sequence[int], old: Shape, new: Shape) -> Layout | None:
    """The layout of shape ``new`` that leaves every element on its rank; None if there is none."""
    if any(known(size == 0) for size in old):
        return tuple(
            cut if cut and cut.dim < len(new) and known(old[cut.dim] == new[cut.dim]) else None
            for cut in layout
        )
    # Uneven shards differ by rank. Every rank follows all of them, so that all decide alike.
    blocks = [(old, new)]
    routed: list[Cut | None] = []
    for cut, ranks in zip(layout, mesh, strict=True):
        if cut is None:
            routed.append(None)
        elif (dim := _untouched(cut.dim, blocks)) is not None:
            routed.append(Cut(dim, cut.split))
        elif ranks == 1:
            routed.append(_nominal(cut, *blocks[0]))
        elif landed := _land(cut, ranks, blocks):
            routed.append(landed[0])
            blocks = landed[1]
        else:
            return None
    return tuple(routed)


def cheapest(layout: Layout, mesh: Sequence[int], old: Shape, new: Shape) -> tuple[Layout, Layout]:
    """The layout to move to before the view, and the layout after it."""
    if (routed := route(layout, mesh, old, new)) is not None:
        return layout, routed
    choices = [
        [cut, *(Cut(dim) for dim in range(len(old)) if dim != cut.dim), None]
        if cut and ranks > 1
        else [cut]
        for cut, ranks in zip(layout, mesh, strict=True)
    ]
    for target in sorted(itertools.product(*choices), key=lambda to: _traffic(layout, to, mesh)):
        if not _new_cuts_are_even(layout, target, mesh, old):
            continue
        if (routed := route(target, mesh, old, new)) is not None:
            return target, routed
    raise AssertionError("a replicated tensor can take any shape")


def _untouched(dim: int, blocks: list[_Block]) -> int | None:
    """The output dimension that is ``dim`` itself. Any cut of it carries over, even or not."""
    for out in sorted(range(len(blocks[0][1])), key=lambda out: abs(out - dim)):
        if all(
            known(math.prod(old[:dim]) == math.prod(new[:out])) and known(old[dim] == new[out])
            for old, new in blocks
        ):
            return out
    return None


def _nominal(cut: Cut, old: Shape, new: Shape) -> Cut | None:
    """An axis of one rank divides nothing. It goes where the start of its dimension goes."""
    before = math.prod(old[: cut.dim]) * cut.split
    return next((Cut(d) for d in range(len(new)) if known(math.prod(new[: d + 1]) > before)), None)


def _land(cut: Cut, ranks: int, blocks: list[_Block]) -> tuple[Cut, list[_Block]] | None:
    """The output cut that has the same mesh mode as ``cut``, and the blocks that it leaves."""
    for dim in range(len(blocks[0][1])):
        found = [_land_on(dim, cut, ranks, *block) for block in blocks]
        landed = [one for one in found if one]
        if len(landed) == len(found) and all(known(s == landed[0][0]) for s, _ in landed[1:]):
            split = landed[0][0]
            return Cut(dim, split), [block for _, left in landed for block in left]
    return None


def _land_on(
    dim: int, cut: Cut, ranks: int, old: Shape, new: Shape
) -> tuple[Size, list[_Block]] | None:
    size, split = old[cut.dim], cut.split
    if not known(size % split == 0):
        # Chunking 6 into 4 gives 3 pieces of 2.
        piece = _chunk(size, split)
        if not known(size % piece == 0):
            return None
        split = size // piece
    periods, above = math.prod(old[: cut.dim]) * split, math.prod(new[:dim])
    if not known(periods % above == 0):
        return None
    new_split = periods // above
    if not known(new[dim] % new_split == 0):
        return None
    piece, new_piece = size // split, new[dim] // new_split
    if known(piece % ranks == 0) and known(new_piece % ranks == 0):
        shares = [(piece // ranks, new_piece // ranks)]
    else:
        share, new_share = _chunk(piece, ranks), _chunk(new_piece, ranks)
        if not known(share * new_piece == new_share * piece):
            return None
        shares = [(share, new_share)]
        if not known(piece % share == 0):
            shares.append((piece % share, new_piece % new_share))
    return new_split, [
        (_resized(old, cut.dim, split * a), _resized(new, dim, new_split * b)) for a, b in shares
    ]


def _chunk(size: Size, chunks: Size) -> Size:
    return (size + chunks - 1) // chunks


def _resized(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _new_cuts_are_even(source: Layout, target: Layout, mesh: Sequence[int], shape: Shape) -> bool:
    for before, cut in zip(source, target, strict=True):
        if cut and cut is not before:
            parts = math.prod(
                ranks * other.split
                for other, ranks in zip(target, mesh, strict=True)
                if other and other.dim == cut.dim
            )
            if not known(shape[cut.dim] % parts == 0):
                return False
    return True


def _traffic(source: Layout, target: Layout, mesh: Sequence[int]) -> tuple[float, int]:
    """What a rank receives, in units of its shard; then, for ties, the copies left at the end."""
    # A cut divides what earlier axes left, so it must be undone if they change its dimension.
    undone: list[int] = []
    disturbed: set[int] = set()
    for axis, (before, after) in enumerate(zip(source, target, strict=True)):
        if before and (before is not after or before.dim in disturbed):
            undone.append(axis)
            disturbed.update(cut.dim for cut in (before, after) if cut)
    held, received = 1, 0.0
    for axis in reversed(undone):
        before, after, ranks = source[axis], target[axis], mesh[axis]
        earlier = {cut.dim for a in undone if a < axis for cut in (source[a], target[a]) if cut}
        plain = before is not None and known(before.split == 1)
        if plain and after and after is not before and after.dim not in earlier:
            received += held * (ranks - 1) / ranks
        else:
            received += held * (ranks - 1)
            held *= ranks
    return received, math.prod(n for cut, n in zip(target, mesh, strict=True) if cut is None)
