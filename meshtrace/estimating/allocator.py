"""What torch's caching allocator reserves for a tape, after c10/cuda/CUDACachingAllocator.cpp.

Each stream, and each CUDA graph, has a pool for small blocks and one for large ones. A request
takes the smallest free block that holds it, and free neighbours in one segment are joined. A block
is free as soon as its tensor is: the delay of ``record_stream`` is left out.
"""

import bisect
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.estimating.allocator_options import Options, options_in
from meshtrace.estimating.taping.tape import HOST, Allocate, Boundary, EmptyCache, Free, Tape

_MIB = 1 << 20
_GRAIN, _MOST_SMALL, _LEAST_ALONE = 512, _MIB, 10 * _MIB
_SMALL_SEGMENT = 2 * _MIB
_SEGMENT_DISTANCE = 1 << 70


class Reserved(NamedTuple):
    bytes: int
    #: Whether it had to give its cache back to stay within the capacity.
    was_flushed: bool
    #: The most that its blocks in use take in the steps, which ``max_memory_allocated`` tells.
    allocated: int = 0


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

    def take(self, block: _Block, size: int, least_rest: float) -> _Block:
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
    def __init__(self, capacity: float, options: Options) -> None:
        self.capacity, self.options, self.is_expandable = capacity, options, options.is_expandable
        self.pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        self.addresses = itertools.count(0, _SEGMENT_DISTANCE)
        self.reserved = self.live = self.most = self.most_live = 0
        self.was_flushed = False

    def allocate(self, size: int, stream: int) -> tuple[_Pool, _Block]:
        size = self._rounded(size)
        is_small = size <= _MOST_SMALL
        pool = self.pools[stream, is_small]
        block = pool.best_fit(size)
        if block is None or not self._may_take(block, size):
            block = self._grow(pool, size, is_small=is_small)
        if is_small or self.is_expandable:
            pool.take(block, size, _GRAIN)
        else:
            pool.take(block, size, _MOST_SMALL + 1 if size < self.options.max_split else math.inf)
        self.live += block.size
        held = self.reserved
        if self.is_expandable and held > self.capacity:  # It can give back every page that is free.
            held, self.was_flushed = int(max(self.capacity, _rounded(self.live, _MIB))), True
        self.most, self.most_live = max(self.most, held), max(self.most_live, self.live)
        return pool, block

    def _rounded(self, size: int) -> int:
        divisions = self.options.divisions
        if divisions > 1 and size > _GRAIN * divisions:
            return _rounded(size, (1 << size.bit_length() - 1) // divisions)
        return _rounded(size, _GRAIN)

    def _may_take(self, block: _Block, size: int) -> bool:
        """A block that may not be split is kept for a request of about its own size."""
        options = self.options
        if self.is_expandable or block.size < options.max_split:
            return True
        return options.max_split <= size and block.size < size + options.max_rounding

    def _grow(self, pool: _Pool, size: int, *, is_small: bool) -> _Block:
        page, tail = _SMALL_SEGMENT if is_small else self.options.large_segment, pool.tail
        if self.is_expandable:
            more = _rounded(size - (tail.size if tail and tail.is_free else 0), page)
        else:
            more = page if size < _LEAST_ALONE else _rounded(size, 2 * _MIB)
            if self.reserved + more > self.capacity:
                self.was_flushed |= self.flush()
        self.reserved += more
        block = _Block(
            more, tail.address + tail.size if tail else next(self.addresses), before=tail
        )
        if tail:
            tail.after = block
        pool.tail = block if self.is_expandable else None
        pool.put(block)
        return pool.tail or block

    def flush(self) -> bool:
        """Give the idle segments back, or the idle pages. Return whether there were any."""
        before = self.reserved
        for pool in (pool for (stream, _), pool in self.pools.items() if stream > HOST):
            for block in list(pool.free):
                is_whole = not (block.before or block.after)
                if block.size >= self.options.large_segment if self.is_expandable else is_whole:
                    pool.remove(block).is_free = False
                    self.reserved -= block.size
        return self.reserved < before


def reserved_for(tape: Tape, capacity: float = math.inf) -> Reserved:
    """Return the most that the allocator reserves in the whole run."""
    allocator = _Allocator(capacity, options_in(tape.allocator_options))
    blocks: dict[int, tuple[_Pool, _Block]] = {}
    allocated = None
    for entry in tape.whole:
        if type(entry) is Allocate and entry.bytes and entry.stream != HOST:
            blocks[entry.buffer] = allocator.allocate(entry.bytes, entry.stream)
        elif type(entry) is Free and entry.buffer in blocks:
            pool, block = blocks.pop(entry.buffer)
            allocator.live -= block.size
            pool.put(block)
        elif type(entry) is EmptyCache:
            allocator.flush()
        elif type(entry) is Boundary:
            if allocated is None:
                allocator.most_live, allocator.was_flushed = allocator.live, False
            allocated = allocator.most_live
    return Reserved(allocator.most, allocator.was_flushed, allocated or 0)
