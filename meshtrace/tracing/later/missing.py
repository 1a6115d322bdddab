"""Tells whether the steps that were left out may be why the rest of a script has raised.

Its type says whether an exception is usually about something that is missing. The source then
overrules that, where it shows that the loop does or does not make the thing.
"""

import ast
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from types import CodeType, TracebackType
from typing import Literal

from meshtrace._torch import frames
from meshtrace.tracing.following.syntax import body_of, position_of
from meshtrace.tracing.later.settings import Setting, Settings, scope_of

_USUALLY_MISSING = (
    *(NameError, AssertionError, LookupError, ArithmeticError, FileNotFoundError, StopIteration),
    *(ValueError, SystemExit),
)
_SAVES = re.compile(r"(async_)?save(_\w+)?")
_WRITES = re.compile(rf"{_SAVES.pattern}|savefig|savez\w*|write_(text|bytes)|to_(csv|json)")
_LOADS = re.compile(r"load(_\w+)?|from_pretrained")
#: What torch says of a tensor that has too few elements, and of a missing folder.
_TOO_FEW, _NO_FOLDER = re.compile(r"size|shape|empty|range|numel"), "Parent directory"


def cause_of(
    error: BaseException, running: Mapping[CodeType, int], *, skips_folders: bool
) -> Literal["the job", "the skipped steps"] | None:
    """``running`` has the lines of the loop's function and of its callers.

    With ``skips_folders``, the steps that were left out would have made a folder.
    """
    is_usual = isinstance(error, _USUALLY_MISSING) or "NoneType" in str(error)
    if own := [e for e in _entries(error) if frames.is_own_file(frames.file_of(e.tb_frame))]:
        failure = _Failure(error, own[-1], Settings(running))
        if failure.lacks_a_folder():
            return "the skipped steps" if skips_folders else "the job"
        if is_usual and failure.is_the_jobs():
            return "the job"
        is_usual = is_usual or failure.lacks_a_result()
    return "the skipped steps" if is_usual else None


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


class _Failure:
    """An exception, at the last place that it has in the script's own source."""

    def __init__(self, error: BaseException, entry: TracebackType, settings: Settings) -> None:
        code = entry.tb_frame.f_code
        _, line, _, column = next(itertools.islice(code.co_positions(), entry.tb_lasti // 2, None))
        parts = (part for each in body_of(code) or () for part in ast.walk(each))
        kinds = (
            ast.Name if isinstance(error, NameError) else ast.Call | ast.Subscript | ast.Attribute
        )
        found = (e for e in parts if isinstance(e, kinds) and position_of(e) == (line, column))
        self._node: ast.AST | None = next(found, None)
        self._error, self._code, self._settings = error, code, settings
        self._is_raised_here = entry.tb_next is None

    def _calls(self, names: re.Pattern[str]) -> bool:
        match self._node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
                return bool(names.fullmatch(name))
        return False

    def _settings_of(self, node: ast.AST) -> list[Setting]:
        return self._settings.of(node, scope_of(self._code))

    def lacks_a_folder(self) -> bool:
        """Return whether it is about writing into a folder that is not there."""
        if not isinstance(error := self._error, FileNotFoundError):
            return isinstance(error, RuntimeError) and _NO_FOLDER in str(error)
        if not error.filename or os.path.isdir(os.path.dirname(error.filename) or "."):
            return False
        parts = ast.walk(self._node) if self._node else ()
        has_mode = any(getattr(each, "value", None) in ("w", "wb", "a", "x") for each in parts)
        return self._calls(_WRITES) or (has_mode and self._calls(re.compile("open")))

    def is_the_jobs(self) -> bool:
        """Return whether the real job would raise it too, whatever its loop has done."""
        match self._error, self._node:
            case NameError(), ast.Name(name) as variable:
                is_free = name in self._code.co_freevars
                return not is_free and all(e.is_early for e in self._settings_of(variable))
            case KeyError(args=[str(key)]), ast.Subscript(owner, ast.Constant()):
                is_made = key.startswith(parts := tuple(self._settings.fragments)) or key.endswith(
                    parts
                )
                is_alone = self._settings.words.count(key) == 1 and not is_made
                return (
                    is_alone and self._is_fixed(owner) and not self._settings.is_filled_late(owner)
                )
            case AttributeError() | TypeError(), ast.Attribute(owner) | ast.Subscript(owner):
                return self._is_raised_here and self._is_fixed(owner)
            case ValueError() as error, _:
                return self._calls(_SAVES) and "NoneType" not in str(error)
        return False

    def _is_fixed(self, node: ast.AST) -> bool:
        """Return whether the script sets a name, and does so only before its loop."""
        if ast.unparse(node) in ("self", "os.environ"):
            return True
        if not isinstance(node, ast.Name | ast.Attribute):
            return False
        settings = self._settings_of(node)
        if not settings or not all(each.is_early for each in settings):
            return False
        if isinstance(node, ast.Name):
            return node.id not in self._code.co_freevars
        # A constructor may also run after the loop, and be given what that has made.
        is_given = any(isinstance(getattr(e.statement, "value", None), ast.Name) for e in settings)
        return not is_given and self._is_fixed(node.value)

    def lacks_a_result(self) -> bool:
        """Return whether it is about an attribute, a checkpoint or a list that the loop makes."""
        match self._error, self._node:
            case AttributeError() as error, ast.Attribute() as attribute:
                is_wrapped = "DataParallel' object" in str(error)  # It passes on no attribute.
                return self._is_set_late(attribute) and not is_wrapped
            case RuntimeError() as error, ast.Call() as call if _TOO_FEW.search(str(error)):
                return self._reads_a_history(call)
        is_of_files = isinstance(self._error, OSError) or "No such file" in str(self._error)
        return is_of_files and self._calls(_LOADS)

    def _is_set_late(self, node: ast.AST) -> bool:
        return not all(each.is_early for each in self._settings_of(node))

    def _reads_a_history(self, node: ast.AST, depth: int = 2) -> bool:
        """A list that is made anew after the loop, as an evaluation's outputs are, is none."""
        for part in (e for e in ast.walk(node) if isinstance(e, ast.Name | ast.Attribute)):
            late = (each.statement for each in self._settings_of(part) if not each.is_early)
            values = [each.value for each in late if isinstance(each, ast.Assign)]
            is_new = any(isinstance(each, ast.List) for each in values)
            if self._settings.is_filled_late(part) and not is_new:
                return True
            is_derived = depth and isinstance(part, ast.Name) and len(values) == 1
            if is_derived and self._reads_a_history(values[0], depth - 1):
                return True
        return False
