"""Which line of the user's gets a value that Python reads."""

import ast
import bisect
import dis
import threading
from collections.abc import Hashable
from functools import cache
from types import CodeType, FrameType

from meshtrace._torch import frames
from meshtrace.tracing.following.syntax import statements_of


def place_of_read(reader: FrameType) -> Hashable:
    """Return a key for a read.

    It includes the callers, since one helper may read for a logger and for a branch.
    """
    users = (each for each in frames.outwards(reader) if frames.is_user_file(frames.file_of(each)))
    return tuple((frames.file_of(each), each.f_lineno) for each in users), _instruction(reader)


def place_of_chance(reader: FrameType) -> Hashable:
    """Return a key for a read of a clock or a generator. A package's timer has too many callers."""
    own = (each for each in frames.outwards(reader) if frames.is_own_file(frames.file_of(each)))
    return tuple((frames.file_of(f), f.f_lineno) for f in (reader, *own)), _instruction(reader)


def reading_frame() -> FrameType | None:
    """Return the user's frame that gets the value, unless it only makes text of it."""
    if threading.current_thread() is not threading.main_thread():
        return None
    for frame in frames.outwards():
        file = frames.file_of(frame)
        if not (
            frames.is_plumbing(file) or frames.DTENSOR.holds(file) or frames.SCHEDULERS.holds(file)
        ):
            return frame if frames.is_user_file(file) and not _only_formats(frame) else None
    return None


def only_cuts(reader: FrameType) -> bool:
    """Whether the value is the end of a slice, or goes to NumPy, as in cutting out a batch."""
    before, own = _instructions(reader.f_code)[1][_instruction(reader) - 1 :][:2]
    is_numpys = reader.f_globals.get("__name__", "").startswith("numpy.")
    return before == "BUILD_SLICE" or own == "BINARY_SLICE" or is_numpys


@cache
def _instructions(code: CodeType) -> tuple[list[int], list[str]]:
    listed = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    return [each.offset for each in listed], [each.opname for each in listed]


def _instruction(frame: FrameType) -> int:
    """Return the index of the instruction that a frame is at.

    Python 3.11 may make a call from the PRECALL before its CALL.
    """
    is_early = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL"
    return bisect.bisect_right(_instructions(frame.f_code)[0], frame.f_lasti) - 1 + is_early


def _only_formats(frame: FrameType) -> bool:
    """Whether the value goes straight into an f-string."""
    first, *rest = _instructions(frame.f_code)[1][_instruction(frame) :][:4]
    after = (name for name in rest if name not in ("LOAD_CONST", "CONVERT_VALUE"))
    return (next(after, "") if first.startswith("CALL") else first).startswith("FORMAT_")


def sums_up(reader: FrameType) -> bool:
    """Return whether a line keeps what it reads with earlier values, as ``total += ...`` does."""
    return _sums_up(reader.f_code, reader.f_lineno)


@cache
def _sums_up(code: CodeType, line: int) -> bool:
    match (statement := (statements_of(code) or {}).get(line)) and statement.node:
        case ast.AugAssign() | ast.Expr(ast.Call(ast.Attribute(_, "append" | "update"))):
            return True
        case ast.Assign([target], value):
            return ast.unparse(target) in map(ast.unparse, ast.walk(value))
    return False
