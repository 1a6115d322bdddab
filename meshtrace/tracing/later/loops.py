"""Finds the loops of a function in its bytecode, and the ways out of them."""

import bisect
import dis
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from types import CodeType
from typing import NamedTuple

_RAISING = ("RAISE_VARARGS", "RERAISE")
_RETURNING = ("RETURN_VALUE", "RETURN_CONST")
_ALWAYS_JUMPING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class Loop(NamedTuple):
    #: The offset of its first instruction, and those of all.
    head: int
    body: frozenset[int]


class Bytecode:
    """A function's instructions as a graph, without the ways that only an exception takes."""

    def __init__(self, code: CodeType) -> None:
        listed = list(dis.get_instructions(code))
        self.at = {each.offset: each for each in listed}
        self._offsets = list(self.at)
        self._next = dict(itertools.pairwise(self.at))
        self._after: dict[int, list[int]] = defaultdict(list)
        self._before: dict[int, list[int]] = defaultdict(list)
        start = next(each.offset for each in listed if each.opname == "RESUME")
        #: How many values lie on the frame's stack before each instruction.
        self.depths = {start: 0}
        waiting = [start]
        while waiting:
            here = self.at[waiting.pop()]
            for target, jumps in self._ways_from(here):
                self._after[here.offset].append(target)
                self._before[target].append(here.offset)
                if target not in self.depths:
                    effect = dis.stack_effect(here.opcode, here.arg, jump=jumps)
                    self.depths[target] = self.depths[here.offset] + effect
                    waiting.append(target)

    def _ways_from(self, here: dis.Instruction) -> list[tuple[int, bool]]:
        ways = [(here.argval, True)] if here.opcode in dis.hasjrel else []
        if here.opname not in (*_RAISING, *_RETURNING, *_ALWAYS_JUMPING):
            ways.append((self._next[here.offset], False))
        return ways

    def instruction_around(self, offset: int) -> int:
        return self._offsets[bisect.bisect_right(self._offsets, offset) - 1]

    def past_prefixes(self, offset: int) -> int:
        while offset in self.at and self.at[offset].opname == "EXTENDED_ARG":
            offset = self._next[offset]
        return offset

    def loops_around(self, *offsets: int) -> list[Loop]:
        """Return the loops that hold all these places, the innermost first."""
        places = set(map(self.instruction_around, offsets))
        return [each for each in self._loops if places <= each.body]

    @cached_property
    def _loops(self) -> list[Loop]:
        bodies: dict[int, set[int]] = defaultdict(set)
        for end, targets in list(self._after.items()):
            for head in (each for each in targets if each <= end):
                back = _reached([end], lambda at, head=head: () if at == head else self._before[at])  # type: ignore[misc]
                bodies[head] |= {at for at in back if at >= head} | {head}
        loops = [Loop(head, frozenset(body)) for head, body in bodies.items()]
        return sorted(loops, key=lambda loop: len(loop.body))

    def iteration_of(self, loop: Loop) -> int | None:
        """Return the instruction that takes a ``for`` loop's next item. None for a ``while``."""
        head = self.past_prefixes(loop.head)
        return head if self.at[head].opname == "FOR_ITER" else None

    def way_out(self, loop: Loop) -> dict[int, object]:
        """Return the values that a ``while`` loop's tests must find for it to end, by their places.

        That is its own test or else the last that leads to a ``break`` or a ``return``.
        """
        tests = [at for at in sorted(loop.body) if self.at[at].opname.startswith("POP_JUMP")]
        exits = [
            (at, target)
            for at in tests
            for target in self._after[at]
            if target not in loop.body and self._can_return(target)
        ]
        if not exits:
            return {}
        top = min(filter(None, map(self.line, loop.body)))
        last, outside = max(exits, key=lambda each: (self.line(each[0]) == top, each))
        alike = {at: target for at, target in exits if self.line(at) == self.line(last)}
        distances = _reached([*alike.values(), outside], self._before.__getitem__)
        return {
            at: self._value_for(at, min(self._after[at], key=lambda to: distances.get(to, 1 << 30)))
            for at in tests
            if self.line(at) == self.line(last)
        }

    def line(self, offset: int) -> int | None:
        positions = self.at[offset].positions
        return positions and positions.lineno

    def _can_return(self, offset: int) -> bool:
        reached = _reached([offset], self._after.__getitem__)
        return any(self.at[at].opname in _RETURNING for at in reached)

    def _value_for(self, test: int, target: int) -> object:
        name, jumps = self.at[test].opname, self.at[test].argval == target
        if name.endswith("NONE"):
            return None if jumps != name.endswith("NOT_NONE") else True
        return jumps == name.endswith("TRUE")


bytecode_of = cache(Bytecode)


def _reached(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> dict[int, int]:
    """Return each place that can be reached, with its distance."""
    distances = dict.fromkeys(starts, 0)
    queue = list(distances)
    for at in queue:
        for each in neighbours(at):
            if each not in distances:
                distances[each] = distances[at] + 1
                queue.append(each)
    return distances
