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

from torch.fx.experimental.symbolic_shapes import guard_or_false as provably

#: A size may also be a SymInt, which torch's own annotations write as int.
Size = int
Shape = tuple[Size, ...]


class Cut(NamedTuple):
    """``dim`` is chunked into ``split`` pieces, and each piece is chunked over a mesh axis."""

    dim: int
    split: Size = 1


#: A layout has one entry for each mesh axis, which is None if the axis divides nothing.
Layout = tuple[Cut | None, ...]
#: A block is one rank's local shape before the view and its local shape after it.
_Block = tuple[Shape, Shape]


def route(layout: Layout, mesh: Sequence[int], old: Shape, new: Shape) -> Layout | None:
    """Return the layout of shape ``new`` that leaves every element on its rank; None if there is
    none.
    """
    if any(provably(size == 0) for size in old):
        return tuple(
            cut if cut and cut.dim < len(new) and provably(old[cut.dim] == new[cut.dim]) else None
            for cut in layout
        )
    # Uneven shards differ by rank. Every rank follows all of them, so that all decide alike.
    blocks = [(old, new)]
    routed: list[Cut | None] = []
    for cut, ranks in zip(layout, mesh, strict=True):
        if cut is None:
            routed.append(None)
        elif (dim := _same_dim_in_output(cut.dim, blocks)) is not None:
            routed.append(Cut(dim, cut.split))
        elif ranks == 1:
            routed.append(_cut_for_single_rank(cut, *blocks[0]))
        elif matched := _matching_cut(cut, ranks, blocks):
            routed.append(matched[0])
            blocks = matched[1]
        else:
            return None
    return tuple(routed)


def cheapest(layout: Layout, mesh: Sequence[int], old: Shape, new: Shape) -> tuple[Layout, Layout]:
    """Return the layout to move to before the view, and the layout after it."""
    if (routed := route(layout, mesh, old, new)) is not None:
        return layout, routed
    choices = [
        [cut, *(Cut(dim) for dim in range(len(old)) if dim != cut.dim), None]
        if cut and ranks > 1
        else [cut]
        for cut, ranks in zip(layout, mesh, strict=True)
    ]
    for target in sorted(itertools.product(*choices), key=lambda to: _move_cost(layout, to, mesh)):
        if not _new_cuts_are_even(layout, target, mesh, old):
            continue
        if (routed := route(target, mesh, old, new)) is not None:
            return target, routed
    raise AssertionError("a replicated tensor can take any shape")


def _same_dim_in_output(dim: int, blocks: list[_Block]) -> int | None:
    """Return the output dimension that is ``dim`` itself.

    Any cut of it carries over, even or not.
    """
    for out in sorted(range(len(blocks[0][1])), key=lambda out: abs(out - dim)):
        if all(
            provably(math.prod(old[:dim]) == math.prod(new[:out]))
            and provably(old[dim] == new[out])
            for old, new in blocks
        ):
            return out
    return None


def _cut_for_single_rank(cut: Cut, old: Shape, new: Shape) -> Cut | None:
    """An axis of one rank divides nothing. It goes where the start of its dimension goes."""
    before = math.prod(old[: cut.dim]) * cut.split
    return next(
        (Cut(d) for d in range(len(new)) if provably(math.prod(new[: d + 1]) > before)), None
    )


def _matching_cut(cut: Cut, ranks: int, blocks: list[_Block]) -> tuple[Cut, list[_Block]] | None:
    """Return the output cut with the same mesh mode as ``cut``, and the blocks that it leaves."""
    for dim in range(len(blocks[0][1])):
        found = [_matching_split(dim, cut, ranks, *block) for block in blocks]
        matched = [one for one in found if one]
        if len(matched) == len(found) and all(provably(s == matched[0][0]) for s, _ in matched[1:]):
            split = matched[0][0]
            return Cut(dim, split), [block for _, left in matched for block in left]
    return None


def _matching_split(
    dim: int, cut: Cut, ranks: int, old: Shape, new: Shape
) -> tuple[Size, list[_Block]] | None:
    """Return the split with which output dimension ``dim`` matches ``cut``, and the blocks it
    leaves.
    """
    size, split = old[cut.dim], cut.split
    if not provably(size % split == 0):
        # There can be fewer pieces than were asked for: chunking 6 into 4 gives 3 pieces of 2.
        piece = _chunk_size(size, split)
        if not provably(size % piece == 0):
            return None
        split = size // piece
    periods, above = math.prod(old[: cut.dim]) * split, math.prod(new[:dim])
    if not provably(periods % above == 0):
        return None
    new_split = periods // above
    if not provably(new[dim] % new_split == 0):
        return None
    piece, new_piece = size // split, new[dim] // new_split
    if provably(piece % ranks == 0) and provably(new_piece % ranks == 0):
        shares = [(piece // ranks, new_piece // ranks)]
    else:
        share, new_share = _chunk_size(piece, ranks), _chunk_size(new_piece, ranks)
        if not provably(share * new_piece == new_share * piece):
            return None
        shares = [(share, new_share)]
        if not provably(piece % share == 0):
            shares.append((piece % share, new_piece % new_share))
    return new_split, [
        (_resized(old, cut.dim, split * a), _resized(new, dim, new_split * b)) for a, b in shares
    ]


def _chunk_size(size: Size, chunks: Size) -> Size:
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
            if not provably(shape[cut.dim] % parts == 0):
                return False
    return True


def _move_cost(source: Layout, target: Layout, mesh: Sequence[int]) -> tuple[float, int]:
    """Return what a rank receives, in units of its shard; then, for ties, the copies left at the
    end.
    """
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
        plain = before is not None and provably(before.split == 1)
        if plain and after and after is not before and after.dim not in earlier:
            received += held * (ranks - 1) / ranks
        else:
            received += held * (ranks - 1)
            held *= ranks
    return received, math.prod(n for cut, n in zip(target, mesh, strict=True) if cut is None)
