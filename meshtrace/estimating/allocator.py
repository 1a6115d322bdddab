"""What torch's caching allocator reserves for a tape, after c10/cuda/CUDACachingAllocator.cpp.

Each stream has a pool for small blocks and one for large ones. A request takes the smallest free
block that holds it, and free neighbours in one segment are joined. A block is free as soon as its
tensor is: the delay of ``record_stream`` is left out.
"""

import bisect
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.estimating.taping.tape import Allocate, Free, Tape

_MIB = 1 << 20
_GRAIN, _MOST_SMALL, _LEAST_ALONE = 512, _MIB, 10 * _MIB
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * _MIB, 20 * _MIB
_SEGMENT_DISTANCE = 1 << 70


class Reserved(NamedTuple):
    bytes: int
    #: Whether it had to give its cache back to stay within the capacity.
    was_flushed: bool


@dataclass(eq=False, slots=True)
class _Block:
    size: int
    address: int
    is_free: bool = True
    before: "_Block | None" = None
    after: "_Block | None" = None


def _order(block: _Block) -> tuple[int, int]:
    return block.size, block.address


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class _Pool:
    def __init__(self) -> None:
        self.free: list[_Block] = []
        #: The last block of the expandable segment.
        self.tail: _Block | None = None

    def put(self, block: _Block) -> None:
        """Free a block, and join it with its neighbours."""
        if block.before and block.before.is_free:
            block = self.remove(block.before)
            self._swallow_next(block)
        if block.after and block.after.is_free:
            self.remove(block.after)
            self._swallow_next(block)
        block.is_free = True
        bisect.insort(self.free, block, key=_order)

    def _swallow_next(self, block: _Block) -> None:
        gone = block.after
        assert gone is not None
        block.size, block.after = block.size + gone.size, gone.after
        if gone.after:
            gone.after.before = block
        if self.tail is gone:
            self.tail = block

    def remove(self, block: _Block) -> _Block:
        return self.free.pop(bisect.bisect_left(self.free, _order(block), key=_order))

    def best_fit(self, size: int) -> _Block | None:
        """Find the smallest free block that fits.

        The end of an expandable segment counts as the largest, since it can grow.
        """
        first = bisect.bisect_left(self.free, (size, 0), key=_order)
        return min(self.free[first : first + 2], key=lambda each: each is self.tail, default=None)

    def take(self, block: _Block, size: int, least_rest: int) -> _Block:
        self.remove(block).is_free = False
        if block.size - size >= least_rest:
            rest = _Block(block.size - size, block.address + size, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self.tail = rest if self.tail is block else self.tail
            bisect.insort(self.free, rest, key=_order)
        return block


class _Allocator:
    def __init__(self, capacity: float, *, is_expandable: bool) -> None:
        self.capacity, self.is_expandable = capacity, is_expandable
        self.pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        self.addresses = itertools.count(0, _SEGMENT_DISTANCE)
        self.reserved = self.live = self.most = 0
        self.was_flushed = False

    def allocate(self, size: int, stream: int) -> tuple[_Pool, _Block]:
        size = _rounded(size, _GRAIN)
        is_small = size <= _MOST_SMALL
        pool = self.pools[stream, is_small]
        block = pool.best_fit(size) or self._grow(pool, size, is_small=is_small)
        pool.take(block, size, _GRAIN if is_small or self.is_expandable else _MOST_SMALL + 1)
        self.live += block.size
        held = self.reserved
        if self.is_expandable and held > self.capacity:  # It can give back every page that is free.
            held, self.was_flushed = int(max(self.capacity, _rounded(self.live, _MIB))), True
        self.most = max(self.most, held)
        return pool, block

    def _grow(self, pool: _Pool, size: int, *, is_small: bool) -> _Block:
        page, tail = _SMALL_SEGMENT if is_small else _LARGE_SEGMENT, pool.tail
        if self.is_expandable:
            more = _rounded(size - (tail.size if tail and tail.is_free else 0), page)
        else:
            more = page if size < _LEAST_ALONE else _rounded(size, 2 * _MIB)
            if self.reserved + more > self.capacity:
                self._flush()
        self.reserved += more
        block = _Block(
            more, tail.address + tail.size if tail else next(self.addresses), before=tail
        )
        if tail:
            tail.after = block
        pool.tail = block if self.is_expandable else None
        pool.put(block)
        return pool.tail or block

    def _flush(self) -> None:
        for pool in self.pools.values():
            idle = sum(each.size for each in pool.free if not (each.before or each.after))
            pool.free = [each for each in pool.free if each.before or each.after]
            self.reserved -= idle
            self.was_flushed |= idle > 0


def reserved_for(tape: Tape, capacity: float = math.inf) -> Reserved:
    """Return what the allocator reserves over all steps, since it keeps what an earlier one has
    reserved.
    """
    allocator = _Allocator(capacity, is_expandable=tape.expandable_segments)
    blocks: dict[int, tuple[_Pool, _Block]] = {}
    for entry in tape.entries:
        if type(entry) is Allocate and entry.bytes:
            blocks[entry.buffer] = allocator.allocate(entry.bytes, entry.stream)
        elif type(entry) is Free and entry.buffer in blocks:
            pool, block = blocks.pop(entry.buffer)
            allocator.live -= block.size
            pool.put(block)
    return Reserved(allocator.most, allocator.was_flushed)
