"""Finding the line at which a trial turns off, by comparing its lines with those of a plain run."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from meshtrace._torch import frames
from meshtrace._torch.dispatch import disable_dynamo

MAX_JUMPS = 20_000
#: Two runs that are back on one line within so many jumps have only taken a detour, as to log.
_DETOUR = 40


class Jump(NamedTuple):
    file: str
    start: int
    end: int
    #: How many calls the rank had started by then.
    calls: int


def log_jumps(note: Callable[[Jump], None], count_calls: Callable[[], int]) -> None:
    """From now on, note each move from line to line in the user's running functions, and in later
    calls of them.
    """
    running = [each for each in frames.outwards() if frames.is_user_file(frames.file_of(each))]
    codes = {frame.f_code for frame in running}

    def following(frame: FrameType) -> Any:
        last = [frame.f_lineno]

        @disable_dynamo
        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if event == "line":
                note(Jump(frames.file_of(frame), last[0], frame.f_lineno, count_calls()))
                last[0] = frame.f_lineno
            return on_line

        return on_line

    for frame in running:
        frame.f_trace, frame.f_trace_lines = following(frame), True
    sys.settrace(disable_dynamo(lambda f, *_: following(f) if f.f_code in codes else None))


def turn(plain: Sequence[Jump], other: Sequence[Jump]) -> str | None:
    """Return the first line after which the two do not meet again."""
    at = theirs = 0
    while at < len(other) and theirs < len(plain):
        if other[at] != plain[theirs]:
            ahead = {jump: n for n, jump in reversed(list(enumerate(plain[theirs:][:_DETOUR])))}
            met = [(n, ahead[jump]) for n, jump in enumerate(other[at:][:_DETOUR]) if jump in ahead]
            if not met or _comes_round(other[: at + met[0][0]], plain[theirs + met[0][1]]):
                return frames.source_name(other[at].file, other[at].start)
            at, theirs = at + met[0][0], theirs + met[0][1]
        at, theirs = at + 1, theirs + 1
    return None


def _comes_round(taken: Sequence[Jump], meeting: Jump) -> bool:
    """Return whether two runs meet again only in the next turn of a loop, so that one has skipped a
    part.
    """
    last = taken[-1] if taken else meeting
    return last.file == meeting.file and last.end < last.start
