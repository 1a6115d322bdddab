"""What is put into a running frame, so that one of its loops ends by its own way out.

A ``for`` loop gets an iterator that ends, and the test of a ``while`` loop gets the answer that
ends it. Both are written into the frame's stack of values, for which Python has no interface.
``f_lineno`` would not do: it cannot leave a loop that ends its block, and it skips ``__exit__``.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from meshtrace.capture.events import LoopCut
from meshtrace.tracing.later.iterators import items_left, jump
from meshtrace.tracing.later.loops import Loop, bytecode_of
from meshtrace.tracing.later.stages import is_over_a_range

#: In CPython's ``PyFrameObject`` and ``_PyInterpreterFrame``: where the one points to the other,
#: and where the variables start that the stack follows. 3.14 also puts flags into these pointers.
_FRAME_DATA, _VARIABLES, _WORD = 24, 72, 8
IS_KNOWN_LAYOUT = sys.version_info < (3, 14) and ctypes.sizeof(ctypes.c_void_p) == _WORD


@dataclass
class Cut:
    """How one loop is cut short."""

    on_cut: Callable[[LoopCut], None]
    #: After which step it was decided.
    step: int
    #: How many more steps it may take, and the rounds that count for those, if they are not steps.
    steps: int = 0
    rounds: int = 0
    has_begun: bool = False
    #: How many rounds the real job would run from here, if that has been worked out.
    rounds_left: float = math.inf
    #: By how many rounds the loop's own variable has jumped.
    jump: int = 0

    def goes_on(self, number: int, line: int) -> bool:
        """It is called wherever the loop would go on by itself."""
        if not self.has_begun:
            self.has_begun, steps = True, 0 if self.rounds else self.steps
            self.on_cut(LoopCut(self.step, number, line, self.rounds, steps, self._end_after))
        return self.steps > 0

    def _end_after(self, rounds: int) -> None:
        self.rounds_left = rounds

    def see_update(self) -> None:
        self.steps -= self.has_begun


class Ending:
    """Stands in for a loop's iterator. One over a range still gives its last numbers, as many
    scripts save or evaluate in the last round.
    """

    def __init__(self, rest: Iterator[Any], cut: Cut, rounds: int) -> None:
        """``rounds`` is how many it takes for the steps that are still to be run."""
        self.rest, self.cut, self._rounds = rest, cut, rounds
        if is_over_a_range(rest) and (left := items_left(rest)):
            cut.steps, cut.rounds = 0, min(rounds, left)
        self._to_give = cut.rounds

    def __iter__(self) -> "Ending":
        return self

    def __next__(self) -> Any:
        cut, left = self.cut, items_left(self.rest)
        is_first, self._to_give = not cut.has_begun, self._to_give - 1
        line = sys._getframe(1).f_lineno
        if left == 0 or not (cut.goes_on(id(self.rest), line) or self._to_give >= 0):
            raise StopIteration
        if is_first and (rounds := min(left or math.inf, cut.rounds_left)) < math.inf:
            cut.jump = jump(self.rest, max(int(rounds) - self._rounds, 0))
        return next(self.rest)


class Answering:
    """A frame's trace function, which replaces what some of its tests are about to find."""

    def __init__(self) -> None:
        self.loops: dict[Loop, tuple[dict[int, object], Cut]] = {}
        self._answered = set[Loop]()

    def __call__(self, frame: FrameType, event: str, _: object) -> "Answering":
        code = bytecode_of(frame.f_code)
        here = code.past_prefixes(frame.f_lasti)
        for loop, (answers, cut) in list(self.loops.items()) if event == "opcode" else ():
            if here in answers:
                slot = slot_at(frame, code.depths[here])
                found = bool(slot.value) if type(slot.value) is int else slot.value
                if found is answers[here] or not cut.goes_on(id(frame), frame.f_lineno):
                    put(slot, answers[here])
                    self._answered.add(loop)
            elif loop in self._answered and here not in loop.body:
                # It has ended, and a loop around it may run it again.
                self._answered.remove(loop)
                del self.loops[loop]
        return self


def slot_at(frame: FrameType, depth: int) -> "ctypes.py_object[Any]":
    """Return the top of a frame's stack, when that holds so many values."""
    code = frame.f_code
    count = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    data = ctypes.c_void_p.from_address(id(frame) + _FRAME_DATA).value
    assert data is not None
    return ctypes.py_object.from_address(data + _VARIABLES + _WORD * (count + depth - 1))


def put(slot: "ctypes.py_object[Any]", value: object) -> None:
    """The old value keeps its reference, since an instruction that is running may release it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    ctypes.c_void_p.from_address(ctypes.addressof(slot)).value = id(value)
