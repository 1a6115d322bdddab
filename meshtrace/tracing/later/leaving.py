"""Makes a running script leave its training loops by their own ways out.

A ``for`` loop gets an iterator that ends, and the test of a ``while`` loop gets the answer that
ends it. Both are written into the frame's stack of values, for which Python has no interface.
``f_lineno`` would not do: it cannot leave a loop that ends its block, and it skips ``__exit__``.
"""

import ctypes
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace.capture.events import LoopCut
from meshtrace.tracing.later.iterators import OVER_A_RANGE, items_left
from meshtrace.tracing.later.loops import Bytecode, Loop, bytecode_of
from meshtrace.tracing.later.stages import has_stages_left

#: In CPython's ``PyFrameObject`` and ``_PyInterpreterFrame``: where the one points to the other,
#: and where the variables start that the stack follows. 3.14 also puts flags into these pointers.
_FRAME_DATA, _VARIABLES, _WORD = 24, 72, 8
_IS_KNOWN_LAYOUT = sys.version_info < (3, 14) and ctypes.sizeof(ctypes.c_void_p) == _WORD

#: Frames of the user's, the innermost first, each with the instruction that it is at.
Places = Mapping[FrameType, int]


def places_here() -> Places:
    return {f: f.f_lasti for f in frames.outwards() if frames.is_user_file(f.f_code.co_filename)}


class _Ending:
    """Stands in for a loop's iterator. A range still gives its last numbers, as many scripts save
    or evaluate in the last round, and then has none left.
    """

    def __init__(self, rest: Iterator[Any], rounds: int, on_cut: Callable[[LoopCut], None]) -> None:
        self.rest, self.last, self._on_cut = rest, list[Any](), on_cut
        if type(rest) is OVER_A_RANGE and (left := operator.length_hint(rest)):
            self.last += rest.__reduce__()[1][0][-min(rounds, left) :]

    def __iter__(self) -> "_Ending":
        return self

    def __next__(self) -> Any:
        if items_left(self.rest) != 0:
            self._on_cut(LoopCut(id(self.rest), sys._getframe(1).f_lineno, len(self.last)))
        if self.last:
            self.rest.__setstate__(sys.maxsize)  # type: ignore[attr-defined]
            return self.last.pop(0)
        raise StopIteration


class Exit(NamedTuple):
    """How a script was taken out of its loops."""

    #: After which step.
    step: int
    #: Whether a loop of the script's own lay around another, as one over epochs does.
    has_epochs: bool
    #: Whether it took a trace function, as a ``while`` loop does.
    is_traced: bool


class Leaving:
    def __init__(self, on_cut: Callable[[LoopCut], None]) -> None:
        """``on_cut`` is called wherever a loop goes another way than it would by itself."""
        self._on_cut = on_cut
        #: Whether a later stage, and the end of a range, get two steps. Only a second step holds
        #: what the first has left behind, such as a new optimizer's state.
        self.takes_two_steps = self._has_waited = False
        #: By the ids of their iterators, the items that the loops had left as the step began.
        self._left: dict[int, int | None] = {}
        #: None until a loop has been cut short.
        self.exit: Exit | None = None
        #: For each call of ``leave``: its ``for`` loops' lines, and their last rounds.
        self.cuts: list[Hashable] = []
        #: The line of a loop whose later stages are not run.
        self.skipped_stages: str | None = None
        #: Whether that loop lies in another, as ``for phase in ("train", "val")`` does.
        self.are_stages_repeated = False

    def see_start(self) -> Places:
        """Return where the script is, at the start of a step after which it is to leave."""
        self._left = {id(each): items_left(each) for each in iterators_here()}
        return places_here()

    def leave(self, step: int, start: Places, end: Places) -> None:
        """End each loop that holds both the start and the end of the step, when it comes round."""
        if self._waits_a_step(start, end):
            return
        is_inside = has_more = False
        last_rounds = []
        for frame, code, loop in (loops := list(_loops_around(start, end))):
            if (iteration := code.iteration_of(loop)) is None:
                is_inside |= self._answer_tests(frame, code.way_out(loop))
                has_more = True
            # A generator whose own loop ends is left to end by itself.
            elif not is_inside or code.instruction_around(end[frame]) != iteration:
                slot, file = _slot(frame, code.depths[iteration]), frames.file_of(frame)
                if is_inside and frames.is_own_file(file) and has_stages_left(slot.value):
                    self.skipped_stages = frames.source_name(file, code.line(iteration) or 0)
                    self.are_stages_repeated = loop is not loops[-1][2]
                rounds = 1 if is_inside else self._last_rounds(slot.value)
                is_inside, has_more = True, has_more or items_left(slot.value) != 0
                if not isinstance(slot.value, _Ending):
                    _put(slot, _Ending(slot.value, rounds, self._on_cut))
                last_rounds.append((code.line(iteration), len(slot.value.last)))
        self.cuts.append(tuple(last_rounds))
        if self.exit is None and is_inside and has_more:
            has_epochs = any(frames.is_own_file(frames.file_of(each[0])) for each in loops[1:])
            is_traced = any(code.iteration_of(loop) is None for _, code, loop in loops)
            self.exit = Exit(step, has_epochs, is_traced)

    def _waits_a_step(self, start: Places, end: Places) -> bool:
        """A range need not, since its last rounds are still to come."""
        is_due = self.takes_two_steps and self.exit and not self._has_waited
        innermost = _iterators(start, end)[-1:] if is_due else ()
        self._has_waited = any(type(each) not in (_Ending, OVER_A_RANGE) for each in innermost)
        return self._has_waited

    def _last_rounds(self, rest: object) -> int:
        """A step takes several rounds if it accumulates gradients."""
        before, now = self._left.get(id(rest)) or 0, items_left(rest) or 0
        return 2 * max(before - now + 1, 1) if self.takes_two_steps else 1

    def _answer_tests(self, frame: FrameType, answers: Mapping[int, object]) -> bool:
        if answers:
            known = frame.f_trace.answers if isinstance(frame.f_trace, _Answering) else {}
            frame.f_trace = _Answering({**known, **answers}, self._on_cut)
            frame.f_trace_opcodes = True
            sys.settrace(into_no_call)
        return bool(answers)


def _loops_around(start: Places, end: Places) -> Iterator[tuple[FrameType, Bytecode, Loop]]:
    for frame in (each for each in end if each in start and _IS_KNOWN_LAYOUT):
        code = bytecode_of(frame.f_code)
        yield from ((frame, code, each) for each in code.loops_around(start[frame], end[frame]))


def _iterators(start: Places, end: Places) -> list[object]:
    """Return that of each loop, the outermost first. A ``while`` loop has None."""
    loops = [
        (frame, code, code.iteration_of(loop)) for frame, code, loop in _loops_around(start, end)
    ]
    return [
        None if iteration is None else _slot(frame, code.depths[iteration]).value
        for frame, code, iteration in reversed(loops)
    ]


def position_of(frame: FrameType) -> Hashable:
    """Return where a frame is in its source. Two calls on one line differ."""
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def calls_to_the_loops() -> Hashable:
    """Return the calls that lead to the outermost running loop. They tell stages apart."""
    callers = itertools.takewhile(lambda e: not iterators_in(e), reversed(list(places_here())))
    return tuple(map(position_of, callers))


def iterators_here() -> list[object]:
    """Return that of each running loop, the outermost first. A ``while`` loop has None."""
    return _iterators(here := places_here(), here)


def iterators_in(frame: FrameType) -> list[object]:
    """Return the script's own iterators of a frame's running loops, the outermost first."""
    found = _iterators(here := {frame: frame.f_lasti}, here)
    return [each.rest if type(each) is _Ending else each for each in found]


class _Answering:
    """A frame's trace function, which replaces what some of its tests are about to find."""

    def __init__(self, answers: Mapping[int, object], on_cut: Callable[[LoopCut], None]) -> None:
        self.answers, self._on_cut = answers, on_cut

    def __call__(self, frame: FrameType, event: str, _: object) -> "_Answering":
        code = bytecode_of(frame.f_code)
        if event == "opcode" and (test := code.past_prefixes(frame.f_lasti)) in self.answers:
            slot = _slot(frame, code.depths[test])
            found = bool(slot.value) if type(slot.value) is int else slot.value
            if found is not self.answers[test]:
                self._on_cut(LoopCut(id(frame), frame.f_lineno, last_rounds=0))
            _put(slot, self.answers[test])
        return self


def into_no_call(frame: FrameType, event: str, _: object) -> None:
    return None


def _slot(frame: FrameType, depth: int) -> "ctypes.py_object[Any]":
    """Return the top of a frame's stack, when that holds so many values."""
    code = frame.f_code
    count = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    data = ctypes.c_void_p.from_address(id(frame) + _FRAME_DATA).value
    assert data is not None
    return ctypes.py_object.from_address(data + _VARIABLES + _WORD * (count + depth - 1))


def _put(slot: "ctypes.py_object[Any]", value: object) -> None:
    """The old value keeps its reference, since an instruction that is running may release it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    ctypes.c_void_p.from_address(ctypes.addressof(slot)).value = id(value)
