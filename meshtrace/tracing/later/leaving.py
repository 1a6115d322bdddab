"""Makes a running script leave its training loops, and tells which loops are running."""

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from meshtrace._torch import frames
from meshtrace.capture.events import LoopCut
from meshtrace.tracing.later.endings import IS_KNOWN_LAYOUT, Answering, Cut, Ending, put, slot_at
from meshtrace.tracing.later.iterators import items_left
from meshtrace.tracing.later.loops import Bytecode, Loop, bytecode_of
from meshtrace.tracing.later.stages import has_stages_left

#: Frames of the user's, the innermost first, each with the instruction that it is at.
Places = Mapping[FrameType, int]


def places_here() -> Places:
    return {f: f.f_lasti for f in frames.outwards() if frames.is_user_file(f.f_code.co_filename)}


class Exit(NamedTuple):
    """How a script was taken out of its loops."""

    #: After which step.
    step: int
    #: Whether a loop of the script's own lay around another, as one over epochs does.
    has_epochs: bool
    #: Whether it took a trace function, as a ``while`` loop does.
    is_traced: bool
    #: The line of the function that holds the outermost loop, and those of its callers.
    lines: Mapping[CodeType, int]


class Leaving:
    def __init__(self, on_cut: Callable[[LoopCut], None]) -> None:
        """``on_cut`` is called wherever a loop goes another way than it would by itself."""
        self._on_cut = on_cut
        #: How many of its last steps each training loop still runs, besides a range's last round.
        self.last_steps = 0
        #: By the ids of their iterators, the items that the loops had left as the step began.
        self._left: dict[int, int | None] = {}
        self._of_for_loops: list[Cut] = []
        #: None until a loop has been cut short.
        self.exit: Exit | None = None
        #: For each call of ``leave``: its ``for`` loops' lines, and their last rounds.
        self.cuts: list[Hashable] = []
        #: The line of a loop whose later stages are not run.
        self.skipped_stages: str | None = None
        #: Whether that loop lies in another, as ``for phase in ("train", "val")`` does.
        self.are_stages_repeated = False

    @property
    def jumps(self) -> list[tuple[int, int]]:
        """After which steps a loop's variable has jumped for its last steps, and by how much."""
        return [(e.step, e.jump) for e in self._of_for_loops if e.jump and self.last_steps]

    def see_start(self) -> Places:
        """Return where the script is, at the start of a step after which it is to leave."""
        self._left = {id(each): items_left(each) for each in iterators_here()}
        return places_here()

    def leave(self, step: int, start: Places, end: Places) -> None:
        """End each loop that holds both the start and the end of the step, when it comes round."""
        is_inside = has_more = False
        last_rounds = []
        for frame, code, loop in (loops := list(_loops_around(start, end))):
            if (iteration := code.iteration_of(loop)) is None:
                is_inside |= self._end_while(step, frame, loop, is_inside=is_inside)
                has_more = True
            # A generator whose own loop ends is left to end by itself.
            elif not is_inside or code.instruction_around(end[frame]) != iteration:
                slot, file = slot_at(frame, code.depths[iteration]), frames.file_of(frame)
                if is_inside and frames.is_own_file(file) and has_stages_left(slot.value):
                    self.skipped_stages = frames.source_name(file, code.line(iteration) or 0)
                    self.are_stages_repeated = loop is not loops[-1][2]
                has_more |= items_left(slot.value) != 0
                if not isinstance(slot.value, Ending):
                    put(slot, self._ending(step, slot.value, 0 if is_inside else self.last_steps))
                slot.value.cut.see_update()
                last_rounds.append((code.line(iteration), slot.value.cut.rounds))
                is_inside = True
        self.cuts.append(tuple(last_rounds))
        if self.exit is None and is_inside and has_more:
            has_epochs = any(frames.is_own_file(frames.file_of(each[0])) for each in loops[1:])
            is_traced = any(code.iteration_of(loop) is None for _, code, loop in loops)
            lines = {each.f_code: each.f_lineno for each in frames.outwards(loops[-1][0])}
            self.exit = Exit(step, has_epochs, is_traced, lines)

    def _ending(self, step: int, rest: Iterator[object], steps: int) -> Ending:
        """A step takes several rounds if it accumulates gradients."""
        rounds = (self._left.get(id(rest)) or 0) - (items_left(rest) or 0) + 1
        self._of_for_loops.append(cut := Cut(self._on_cut, step, steps))
        return Ending(rest, cut, max(steps * max(rounds, 1), 1))

    def _end_while(self, step: int, frame: FrameType, loop: Loop, *, is_inside: bool) -> bool:
        """Return whether it has a way out. An outer one of the script's own gets a last round."""
        if not (answers := bytecode_of(frame.f_code).way_out(loop)):
            return False
        answering = frame.f_trace if isinstance(frame.f_trace, Answering) else Answering()
        is_own = frames.is_own_file(frames.file_of(frame))
        rounds = 1 if is_inside and is_own and self.last_steps else 0
        cut = Cut(self._on_cut, step, rounds if is_inside else self.last_steps, rounds)
        answering.loops.setdefault(loop, (answers, cut))[1].see_update()
        frame.f_trace, frame.f_trace_opcodes = answering, True
        sys.settrace(into_no_call)
        return True


def _loops_around(start: Places, end: Places) -> Iterator[tuple[FrameType, Bytecode, Loop]]:
    for frame in (each for each in end if each in start and IS_KNOWN_LAYOUT):
        code = bytecode_of(frame.f_code)
        yield from ((frame, code, each) for each in code.loops_around(start[frame], end[frame]))


def _iterators(start: Places, end: Places) -> list[object]:
    """Return that of each loop, the outermost first. A ``while`` loop has None."""
    loops = [
        (frame, code, code.iteration_of(loop)) for frame, code, loop in _loops_around(start, end)
    ]
    return [
        None if iteration is None else slot_at(frame, code.depths[iteration]).value
        for frame, code, iteration in reversed(loops)
    ]


def position_of(frame: FrameType) -> tuple[int | None, ...]:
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
    return [each.rest if type(each) is Ending else each for each in found]


def into_no_call(frame: FrameType, event: str, _: object) -> None:
    return None
