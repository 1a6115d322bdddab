"""Which node of the graph each part of a storage holds.

A flat buffer carries many tensors through one collective, of which some may be equal on two ranks
and others not. So a storage is known piece by piece.
"""

import bisect
import ctypes
import itertools
import sys
import zlib
from collections.abc import Sequence
from functools import cache, cached_property
from types import FrameType
from typing import NamedTuple

import torch

from meshtrace._torch import frames
from meshtrace._torch.dispatch import dense_part, hidden_from_modes, in_backward, sparse_parts
from meshtrace._torch.storages import has_data, holds_bytes
from meshtrace.ir.lineage import DATA, LEARNT, PART, UNCERTAIN, Delivery, Form, Node

_ATTRIBUTE = "_meshtrace_contents"
#: Of a larger storage, such as a mapped data set, only the start is hashed.
_MAX_HASHED_BYTES = 1 << 22
_MAX_CALLERS = 2


class Pieces(NamedTuple):
    """A tensor's elements in the order of memory: ``rows`` times over, a run for each node."""

    sizes: Sequence[int]
    nodes: Sequence[int]
    rows: int = 1


class _Stored(NamedTuple):
    #: The byte at which each piece of a row ends.
    ends: list[int]
    nodes: list[int]
    rows: int = 1


_line = cache(frames.source_name)


@cache
def _tells_a_place(file: str) -> bool:
    """A progress bar only passes a loader's batches on."""
    return frames.is_user_file(file) and frames.package_of(file) != "tqdm"


class Place:
    """Where the user's code is. An op's nodes share one, since it takes a walk of the stack."""

    def __init__(self, frame: FrameType | None = None) -> None:
        frame = frame or sys._getframe(1)
        while frame.f_back and not _tells_a_place(frame.f_code.co_filename):
            frame = frame.f_back
        self._frame, file = frame, frame.f_code.co_filename
        self.source = _line(file, frame.f_lineno) if frames.is_user_file(file) else None

    @cached_property
    def callers(self) -> tuple[str, ...]:
        own = (f for f in frames.outwards(self._frame) if frames.is_own_file(f.f_code.co_filename))
        lines = (_line(each.f_code.co_filename, each.f_lineno) for each in own)
        return tuple(itertools.islice(lines, _MAX_CALLERS + 1))


class Contents:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self._numbers = itertools.count()
        self.first_backward = sys.maxsize

    def add(
        self,
        form: Form,
        op: int = 0,
        operands: Sequence[int] = (),
        *,
        numbers: int = 0,
        indices: int = 0,
        traits: int = 0,
        delivery: Delivery | None = None,
        place: Place | None = None,
    ) -> int:
        """Add a node, and return its number."""
        nodes, of_all = self.nodes, LEARNT
        for operand in operands:
            inherited = nodes[operand].traits
            of_all &= inherited
            traits |= inherited
        place = place or Place()
        callers = place.callers if traits & LEARNT and not of_all else ()
        number = next(self._numbers)
        if number < self.first_backward and in_backward():
            self.first_backward = number
        nodes[number] = Node(
            form, op, numbers, indices, tuple(operands), traits, place.source, delivery, callers
        )
        return number

    def unknown(self) -> int:
        return self.add(Form.UNKNOWN, traits=UNCERTAIN)

    def joined(self, nodes: Sequence[int]) -> int:
        return nodes[0] if len(nodes) == 1 else self.add(Form.JOINED, operands=nodes)

    def is_known(self, tensor: torch.Tensor) -> bool:
        dense = dense_part(tensor)
        return dense is not None and hasattr(dense.untyped_storage(), _ATTRIBUTE)

    def value(self, tensor: torch.Tensor) -> int:
        node = self.whole(tensor)
        return self.joined(self.pieces(tensor).nodes) if node is None else node

    def whole(self, tensor: torch.Tensor) -> int | None:
        """Return the node of a tensor that is all of a storage with one node, as most are."""
        if (dense := dense_part(tensor)) is None:
            return None
        stored = getattr(dense.untyped_storage(), _ATTRIBUTE, None)
        return stored if type(stored) is int and _is_whole(dense) else None

    def pieces(self, tensor: torch.Tensor, share: tuple[int, int] = (0, 1)) -> Pieces:
        """Return the pieces that a tensor holds.

        ``share`` picks one of so many equal parts, by its position.
        """
        if (dense := dense_part(tensor)) is None:
            return Pieces((1,), (self.unknown(),))
        storage = dense.untyped_storage()
        stored = getattr(storage, _ATTRIBUTE, None)
        if stored is None:
            setattr(storage, _ATTRIBUTE, stored := self._first_seen(dense))
        if type(stored) is int and share[1] == 1 and _is_whole(dense):
            return Pieces((1,), (stored,))
        start, end = _extent(dense)
        width = (end - start) // share[1]
        start, end = start + share[0] * width, start + (share[0] + 1) * width
        ends, nodes, rows = _Stored([sys.maxsize], [stored]) if isinstance(stored, int) else stored
        period, item = ends[-1], dense.itemsize
        if share[1] == 1 and _is_whole(dense):
            return Pieces([(b - a) // item for a, b in itertools.pairwise([0, *ends])], nodes, rows)
        offset = hash((start, end))
        if rows > 1:
            start, end = start % period, start % period + end - start
            start, end = (start, end) if end <= period else (0, period)
        first = min(bisect.bisect_right(ends, start), len(ends) - 1)
        last = min(max(bisect.bisect_left(ends, end), first), len(ends) - 1)
        cuts = itertools.pairwise([start, *ends[first:last], end])
        place, held = Place(), nodes[first : last + 1]
        parts = [self.add(Form.MAPPED, PART, (n,), indices=offset, place=place) for n in held]
        return Pieces([(b - a) // item for a, b in cuts], parts)

    def put(self, tensor: torch.Tensor, node: int) -> None:
        """Set the value of a new tensor, which has its storage to itself."""
        if (dense := dense_part(tensor)) is not None:
            setattr(dense.untyped_storage(), _ATTRIBUTE, node)
        if tensor.is_sparse:  # Its indices may have spare room, whose bytes mean nothing.
            with hidden_from_modes():
                vars(sparse_parts(tensor)[0].untyped_storage()).setdefault(_ATTRIBUTE, node)

    def write(self, tensor: torch.Tensor, pieces: Pieces, *, fills_gaps: bool = False) -> None:
        """Write pieces into a tensor.

        What lies between the elements of a strided tensor stays, unless it ``fills_gaps``.
        """
        if (dense := dense_part(tensor)) is None:
            return
        (sizes, nodes, rows), is_whole = pieces, _is_whole(dense)
        if is_whole and len(nodes) == 1:
            self.put(dense, nodes[0])
            return
        storage, item, (start, end) = dense.untyped_storage(), dense.itemsize, _extent(dense)
        if dense.numel() * item < end - start and not fills_gaps:
            nodes = [self.joined([*self.pieces(dense).nodes, *nodes])]
        fits = len(nodes) > 1 and sum(sizes) * rows * item == end - start
        if not (fits and dense.is_contiguous() and (is_whole or rows == 1)):
            nodes, rows = [self.joined(nodes)], 1
        ends = [start + item * n for n in itertools.accumulate(sizes)] if nodes[1:] else [end]
        if is_whole:
            setattr(
                storage, _ATTRIBUTE, _Stored(ends, list(nodes), rows) if nodes[1:] else nodes[0]
            )
        elif start < end:
            old = getattr(storage, _ATTRIBUTE, None)
            if not isinstance(old, _Stored) or old.rows > 1:
                whole = self.joined(old.nodes) if isinstance(old, _Stored) else old
                old = _Stored([storage.nbytes()], [self.unknown() if whole is None else whole])
                setattr(storage, _ATTRIBUTE, old)
            _splice(old, start, ends, nodes)

    def _first_seen(self, tensor: torch.Tensor) -> int:
        if (content := digest(tensor, of_storage=True)) is None:
            return self.unknown()
        return self.add(Form.LOADED, numbers=content, traits=DATA * (tensor.numel() > 1))


def digest(tensor: torch.Tensor, *, of_storage: bool = False) -> int | None:
    """Return a hash of a contiguous tensor's bytes, or of the start of any tensor's storage."""
    # A GPU's memory is read as the host's, so a job on real GPUs must never come here.
    if not holds_bytes(storage := tensor.untyped_storage()):
        return None
    start, end = (0, _MAX_HASHED_BYTES) if of_storage else _extent(tensor)
    size = min(end, storage.nbytes()) - start
    if size <= 0 or tensor._is_zerotensor():
        return 0
    return zlib.crc32(ctypes.string_at(storage.data_ptr() + start, size))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the bytes from its first element to its last."""
    if tensor._has_symbolic_sizes_strides:
        return 0, sys.maxsize
    span = tensor.numel()
    if not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + span * tensor.itemsize


def _is_whole(tensor: torch.Tensor) -> bool:
    if tensor._has_symbolic_sizes_strides:
        return True
    size = tensor.untyped_storage().nbytes()
    if type(size) is not int:
        return True
    return tensor.nbytes >= size and (tensor.is_contiguous() or _extent(tensor) == (0, size))


def _splice(stored: _Stored, start: int, ends: list[int], nodes: Sequence[int]) -> None:
    first = bisect.bisect_right(stored.ends, start)
    last = bisect.bisect_right(stored.ends, ends[-1])
    is_cut = first < len(stored.ends) and start > (stored.ends[first - 1] if first else 0)
    stored.nodes[first:last] = [*stored.nodes[first : first + is_cut], *nodes]
    stored.ends[first:last] = [*[start] * is_cut, *ends]


def digest_of_values(tensor: torch.Tensor) -> int | None:
    """Return a hash of any plain tensor's values, or None if it has none."""
    if tensor.layout is not torch.strided or tensor.is_nested or not has_data(tensor):
        return None
    with hidden_from_modes():
        return hash((tuple(tensor.shape), digest(tensor.contiguous())))
