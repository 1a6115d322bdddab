"""Tells whether the steps that were left out may be why the rest of a script has raised.

That takes two things: the failing line reads something that those steps would have changed, and the
exception is of a kind that such a change could prevent.
"""

import ast
import glob
import inspect
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from subprocess import CalledProcessError
from types import CodeType, TracebackType
from typing import Any, Literal

from meshtrace._torch import frames
from meshtrace.capture.events import StepsSkipped
from meshtrace.tracing.following.syntax import position_of
from meshtrace.tracing.later.needs import Need, Needs, has_a_writing_mode
from meshtrace.tracing.later.settings import Settings, Term, key_of, name_of

Cause = Literal["the job", "the skipped steps"]
#: These are usually about a count, and libraries keep counts that the source does not show.
_ABOUT_COUNTS = (AssertionError, IndexError, ArithmeticError, StopIteration, SystemExit)
_FEWER_STEPS: set[Need] = {"history", "count", "library"}
_SAVES = re.compile(r"(async_)?save(_\w+)?")
_WRITES = re.compile(rf"{_SAVES.pattern}|savefig|savez\w*|write_(text|bytes)|to_(csv|json)")
_LOADS = re.compile(r"load(_\w+)?|from_pretrained")
#: What Python, NumPy and torch say of these faults.
_WRONG_CODE = re.compile(
    r"keyword argument|positional argument|(n't|not) pickle|too many values|DataParallel' object"
    r"|Unexpected key\(s\)|size mismatch for"
)
_EMPTY = re.compile(r"empty sequence|argument is empty|zero-size|at least one array")
_TOO_FEW = re.compile(r"size|shape|empty|range|numel")
_NO_FOLDER = re.compile(r"Parent directory (.*) does not exist")


def cause_of(
    error: BaseException,
    running: Mapping[CodeType, int],
    skipped: StepsSkipped | None,
    *,
    has_a_trainer: bool,
) -> Cause | None:
    """Return None if it is not the skipped steps, but a stand-in may still be the cause.

    ``running`` has the lines of the loop's function and of its callers, or nothing if the loop
    was not cut short. With ``has_a_trainer``, the loop is that of a trainer which has been made to
    evaluate and save.
    """
    if _WRONG_CODE.search(str(error)) and not isinstance(error, _ABOUT_COUNTS):
        return "the job"
    if running:
        settings = Settings(running)
        for each in _wrapped_by_the_script(error):
            failure = _Failure(
                each, settings, next(iter(running)), skipped, has_a_trainer=has_a_trainer
            )
            if cause := failure.cause():
                return cause
    has_a_reason = isinstance(error, KeyError) and " " in str(error)  # A library has worded it.
    return "the job" if has_a_reason or "could not be broadcast" in str(error) else None


def _wrapped_by_the_script(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, and then its cause if the script has raised it ``from`` one."""
    yield error
    *_, last = _entries(error)
    is_own = frames.is_own_file(frames.file_of(last.tb_frame))
    if is_own and error.__cause__ and error.__cause__.__traceback__:
        yield error.__cause__


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


class _Failure:
    """An exception, at the last place that it has in the script's own source."""

    def __init__(
        self,
        error: BaseException,
        settings: Settings,
        loop: CodeType,
        skipped: StepsSkipped | None,
        *,
        has_a_trainer: bool,
    ) -> None:
        entries = list(_entries(error))
        self._error, self._skipped, self._settings = error, skipped, settings
        self._is_a_librarys = has_a_trainer or not frames.is_own_file(loop.co_filename)
        # A peer may send what it has set, but cannot define a variable here.
        own_part = skipped and replace(skipped, lines=skipped.own_lines)
        self._needs = Needs(
            self._settings,
            own_part if isinstance(error, NameError) else skipped,
            is_a_librarys=self._is_a_librarys,
        )
        #: Whether such a trainer is still running. It then lacks nothing but counts.
        self._is_in_a_trainer = has_a_trainer and any(e.tb_frame.f_code is loop for e in entries)
        own = [e for e in entries if frames.is_own_file(frames.file_of(e.tb_frame))]
        self._frame = (own or entries)[-1].tb_frame
        self._statements = list(filter(None, map(self._statement_of, own)))
        self._node = self._node_of(own[-1]) if own and self._statements else None

    def _statement_of(self, entry: TracebackType) -> Term | None:
        return self._settings.statement_at(frames.file_of(entry.tb_frame), entry.tb_lineno)

    def _node_of(self, entry: TracebackType) -> ast.AST:
        """Return the name, key, attribute or call that has failed, or else its statement."""
        positions = entry.tb_frame.f_code.co_positions()
        _, line, _, column = next(itertools.islice(positions, entry.tb_lasti // 2, None))
        kinds = {NameError: ast.Name, KeyError: ast.Subscript, AttributeError: ast.Attribute}
        wanted = (*(e for kind, e in kinds.items() if isinstance(self._error, kind)), ast.Call)
        parts = list(ast.walk(statement := self._statements[-1].node))
        found = (e for kind in wanted for e in parts if isinstance(e, ast.expr) and type(e) is kind)
        return next((e for e in found if position_of(e) == (line, column)), statement)

    def _calls(self, names: re.Pattern[str]) -> bool:
        return isinstance(self._node, ast.Call) and bool(names.fullmatch(name_of(self._node.func)))

    def cause(self) -> Cause | None:
        error = self._error
        if isinstance(error, _ABOUT_COUNTS) or _EMPTY.search(str(error)):
            return "the skipped steps"
        if (folder := self._missing_folder()) is not None:
            return "the skipped steps" if self._would_be_made(folder) else "the job"
        if self._has_the_key_with_a_prefix():
            return "the job"
        needs = self._needs_of_the_line()
        if needs & {"unrun", "listing"} or ("text" in needs and self._may_have_written()):
            return "the skipped steps"
        if self._lacks_a_file():
            is_a_typo = self._has_another_suffix() and not self._may_have_written()
            return "the job" if is_a_typo else "the skipped steps"
        if needs & self._excuses():
            return "the skipped steps"
        has_a_key = isinstance(error, KeyError) and not self._has_a_computed_key()
        is_a_save = isinstance(error, ValueError) and self._calls(_SAVES)
        return "the job" if has_a_key or is_a_save else None

    def _needs_of_the_line(self) -> set[Need]:
        if self._node is None:
            return {"library"}
        terms = [Term(self._node, self._statements[-1].scope)]
        if not isinstance(self._error, NameError):
            terms += (test for each in self._statements for test in self._needs.doubts_around(each))
        needs = self._needs.of(terms, only_keys=isinstance(self._error, KeyError))
        if not self._is_in_a_trainer:
            return needs
        # A hook may look for a key that the trainer has not logged yet.
        is_a_look = isinstance(self._node, ast.Subscript) or "NoneType" in str(self._error)
        return needs | {"library"} if is_a_look else needs - {"library"}

    def _excuses(self) -> set[Need]:
        """Return what can cause this kind of exception by being fewer steps along."""
        error = self._error
        if isinstance(self._statements and self._statements[-1].node, ast.Raise):
            return _FEWER_STEPS | {"text"}
        if "NoneType" in str(error):
            return _FEWER_STEPS
        if isinstance(error, KeyError):
            return _FEWER_STEPS if self._has_a_computed_key() else _FEWER_STEPS - {"count"}
        if isinstance(error, ValueError) and not self._calls(_SAVES):
            return _FEWER_STEPS | {"text"}
        is_of_a_size = isinstance(error, RuntimeError) and _TOO_FEW.search(str(error))
        return {"history"} if is_of_a_size else set()

    def _has_a_computed_key(self) -> bool:
        return not isinstance(self._node, ast.Subscript) or key_of(self._node.slice) is None

    def _has_the_key_with_a_prefix(self) -> bool:
        """Return whether a dict has ``module.bias`` in place of ``bias``, or the reverse."""
        if not (isinstance(self._error, KeyError) and isinstance(self._node, ast.Subscript)):
            return False
        name, *path = ast.unparse(self._node.value).split(".")
        items: Any = {**self._frame.f_globals, **frames.variables_of(self._frame)}.get(name)
        for each in path:
            items = inspect.getattr_static(items, each, None)
        key = f".{next(iter(self._error.args), '')}"
        keys = (
            f".{e}" for e in (dict.keys(items) if isinstance(items, dict) else ()) if type(e) is str
        )
        return any(each.endswith(key) or key.endswith(each) for each in keys)

    def _lacks_a_file(self) -> bool:
        error = self._error
        is_named = isinstance(
            error, FileNotFoundError | CalledProcessError
        ) or "No such file" in str(error)
        is_likely = isinstance(error, OSError) or "not exist" in str(error)
        return is_named or (is_likely and self._calls(_LOADS))

    def _may_have_written(self) -> bool:
        is_seen = self._skipped is None or self._skipped.writes or self._is_a_librarys
        return is_seen or self._needs.may_call_unseen(re.compile(f"{_WRITES.pattern}|open"))

    def _has_another_suffix(self) -> bool:
        """Only this shows a wrong name, since any library may write a file now and then."""
        if type(name := getattr(self._error, "filename", None)) is not str:
            return False
        path = Path(name)
        return bool(path.suffix) and any(path.parent.glob(f"{glob.escape(path.stem)}.*"))

    def _missing_folder(self) -> str | None:
        """Return the folder that it writes into, if that is not there."""
        if not isinstance(error := self._error, FileNotFoundError):
            return found[1] if (found := _NO_FOLDER.search(str(error))) else None
        if not error.filename or os.path.isdir(folder := os.path.dirname(error.filename) or "."):
            return None
        has_mode = self._node and has_a_writing_mode(self._node)
        writes = self._calls(_WRITES) or (has_mode and self._calls(re.compile("open")))
        return folder if writes else None

    def _would_be_made(self, folder: str) -> bool:
        if self._needs.may_call_unseen(re.compile("makedirs|mkdir")):
            return True
        made, folder = self._skipped.folders if self._skipped else [None], os.path.abspath(folder)
        starts = (None if each is None else os.path.abspath(each) for each in made)
        return any(e is None or e.startswith(folder) or folder.startswith(e) for e in starts)
