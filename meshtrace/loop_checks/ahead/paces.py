"""How far each running ``for`` loop has come, and how fast. That is quick, and reads no source."""

import math
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, GeneratorType

from meshtrace._torch.loaders import LoaderIterator, batches_given
from meshtrace.loop_checks.ahead.sources import is_read
from meshtrace.tracing.later.iterators import copy_of, items_left, parts_of
from meshtrace.tracing.later.leaving import iterators_in, places_here

#: A ``for`` loop's function, and the number of that function's other ``for`` loops around it.
Key = tuple[CodeType, int]


@dataclass
class Pace:
    """One run of a ``for`` loop, from its first item to its last."""

    iterator: int
    #: The first step of the loop, and the first step of its running round.
    began: int
    round_began: int
    #: A count that falls by one in each round: at first, and now.
    first: int
    count: int
    #: The steps that a round took when the loop last ran.
    earlier: float | None

    @property
    def rounds_seen(self) -> int:
        return self.first - self.count

    @property
    def steps_a_round(self) -> float | None:
        return (self.round_began - self.began) / self.rounds_seen if self.rounds_seen else None


class Paces(dict[Key, Pace]):
    def see_step(self, step: int, *, is_cut: bool) -> None:
        """Once loops have been cut short they skip rounds, so each round counts as a new run."""
        for key, rest in running_loops()[1].items():
            pace, count = self.get(key), _count_of(rest)
            is_same = pace is not None and pace.iterator == id(rest)
            if count is None:
                self.pop(key, None)
            elif pace and is_same and count < pace.count and not is_cut:
                pace.round_began, pace.count = step, count
            elif not (pace and is_same and count == pace.count):
                earlier = (pace.steps_a_round or pace.earlier) if pace else None
                self[key] = Pace(id(rest), step, step, count, count, earlier)


def rounds_left(rest: object) -> float:
    """Return an iterator's items to come, or infinity. A sampler of the user's is asked."""
    if (left := items_left(rest)) is None and (loader := _loader_in(rest)) is not None:
        with suppress(Exception):  # A sampler or a stream may have no length.
            return max(len(loader) - batches_given(loader), 0)
    if left is None and (items := copy_of(rest)) is not None:
        return sum(1 for _ in items)
    return math.inf if left is None else left


def for_loops(frame: FrameType) -> dict[Key, object]:
    """Return the iterator of each of a frame's running ``for`` loops."""
    iterators = (each for each in iterators_in(frame) if each is not None)
    return {(frame.f_code, number): rest for number, rest in enumerate(iterators)}


def running_loops() -> tuple[list[FrameType], dict[Key, object]]:
    """Return the user's frames, the outermost first, and the iterators of their ``for`` loops.

    The frame of a generator follows that of the loop which goes over it.
    """
    found, iterators = list[FrameType](), dict[Key, object]()
    frame: FrameType | None
    for frame in reversed(list(places_here())):
        while frame:
            found.append(frame)
            iterators |= (own := for_loops(frame))
            frame = generator_in([*own.values()][-1]) if own else None
    return found, iterators


def generator_in(rest: object) -> FrameType | None:
    """Return the frame of a generator of the user's, if nothing else tells a loop's length."""
    if items_left(rest) is not None:
        return None
    generators = (each for each in parts_of(rest) if type(each) is GeneratorType)
    own = (e for e in generators if not e.gi_running and is_read(e.gi_code.co_filename))
    return next((each.gi_frame for each in own), None)


def _count_of(rest: object) -> int | None:
    if (left := items_left(rest)) is None and (loader := _loader_in(rest)) is not None:
        return -batches_given(loader)
    return left


def _loader_in(rest: object) -> LoaderIterator | None:
    return next((each for each in parts_of(rest) if issubclass(type(each), LoaderIterator)), None)
