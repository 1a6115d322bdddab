"""Follows the user's calls, lines and returns, through ``sys.settrace`` and through Dynamo."""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType
from typing import Any

from meshtrace._torch import frames, modes, patches, stepping
from meshtrace._torch.compiler import never_compile_at_all
from meshtrace.tracing.following.expressions import Arguments
from meshtrace.tracing.following.functions import Follower, is_comprehension
from meshtrace.tracing.following.scopes import Scope
from meshtrace.tracing.following.sources import Source
from meshtrace.tracing.following.syntax import Position
from meshtrace.tracing.following.values import UNKNOWN, is_marked, kept, matches

Hook = Callable[[FrameType, str, Any], Any]


@cache
def _positions(_: int, code: CodeType) -> list[Position]:
    return [(line, column) for _, line, _, column in code.co_positions()]


class _Running:
    """A frame of Python's."""

    def __init__(self, frame: FrameType, scopes: Mapping[object, Scope]) -> None:
        self.code, self.globals = frame.f_code, frame.f_globals
        self._frame, self._scopes = frame, scopes

    def variables(self) -> Mapping[str, Any]:
        return frames.variables_of(self._frame)

    def callers(self) -> tuple[Hashable, list[Scope]]:
        return _callers(self._frame.f_back, self._scopes)


class _Compiled:
    """A function that Dynamo steps through, and whose tests then never run."""

    def __init__(self, step: stepping.Stepping, scopes: Mapping[object, Scope]) -> None:
        self.code, self.globals, self.variables = step.code, step.globals, step.variables
        self._step, self._scopes = step, scopes

    def callers(self) -> tuple[Hashable, list[Scope]]:
        path, scopes = _callers(sys._getframe(), self._scopes)
        inlined = list(self._step.callers())
        scopes += (self._scopes[each] for each in inlined if each in self._scopes)
        return (path, *(each.position for each in inlined)), scopes


@dataclass(frozen=True)
class _Paused:
    """The hook of a frame that has returned. A generator keeps its marks there until it goes on."""

    marks: dict[str, Any]

    def __call__(self, frame: FrameType, event: str, value: object) -> None:
        return None


def _callers(
    frame: FrameType | None, scopes: Mapping[object, Scope]
) -> tuple[Hashable, list[Scope]]:
    users = (
        [f for f in frames.outwards(frame) if frames.is_user_file(frames.file_of(f))]
        if frame
        else []
    )
    return hash(tuple(f.f_lineno for f in users)), [scopes[f] for f in users if f in scopes]


def _user_frame(frame: FrameType | None) -> FrameType | None:
    while frame and not frames.is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class Hooks:
    def __init__(self, follower: Follower) -> None:
        self._follower, self._known_names, self._pid = follower, 0, os.getpid()
        self._sources = {id(f.__code__): each for f, each in follower.sources.functions.items()}
        #: By their frames, or by Dynamo's in their place.
        self._scopes: dict[object, Scope] = {}
        #: Dynamo compiles the rest of a function anew after a graph break, with the same variables.
        self._compiled_marks: dict[str, dict[str, Any]] = {}
        #: The functions that used no marked name, each with the number of such names at the time.
        self._plain: dict[int, int] = {}
        for hook in (self._on_call, self._on_line, self._on_return, _Paused.__call__):
            never_compile_at_all(hook.__code__)

    def start(self) -> None:
        """From now on, follow this thread."""
        modes.RESTING_HOOKS.append(self._on_call)
        sys.settrace(self._on_call)

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[None]:
        """Inside the block, follow this thread, new ones, and the code that Dynamo compiles."""
        resting = patches.UNFOLLOWED.applied(modes.with_hooks_resting)
        with stepping.watched(self._on_compiled, UNKNOWN), resting:
            threading.settrace(self._on_call)
            self.start()
            try:
                yield
            finally:
                sys.settrace(None)

    def stop(self) -> None:
        """Follow nothing more. The hook takes itself off, since an op may still put it back."""
        self._pid = 0
        self._scopes.clear()
        threading.settrace(None)
        sys.settrace(None)

    def mark_result(self, frame: FrameType, value: Any) -> None:
        """Say what the call that a frame is making will return."""
        if self._can_follow(frame):
            scope = self._follow(frame)
            scope.begin(frame.f_lineno)
            scope.results[self._position(frame)] = value

    def finish(self) -> None:
        """Work out the statements that are still running."""
        for scope in list(self._scopes.values()):
            with self._safely(scope):
                scope.finish()

    @contextlib.contextmanager
    def _safely(self, where: Scope | str) -> Iterator[None]:
        """Hide our own errors from the script. The statement's test is then not settled."""
        try:
            yield
        except Exception:
            self._follower.decisions.give_up(where if isinstance(where, str) else where.source)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Hook | None:
        """Python calls this for every function that starts, so most must leave it at once."""
        code = frame.f_code
        if frames.is_user_file(code.co_filename):
            is_plain = self._pid and self._plain.get(id(code)) == len(self._follower.marks.names)
            back = frame.f_back if is_plain else None
            if back and back not in self._scopes and frames.is_user_file(back.f_code.co_filename):
                return None
            return self._on_user_call(frame)
        caller = self._scopes.get(frame.f_back)
        if (caller is None or caller.statement is None) and id(code) not in self._sources:
            return None
        frame.f_trace_lines = False
        return self._on_return

    def _on_user_call(self, frame: FrameType) -> Hook | None:
        code, given = frame.f_code, None
        if self._pid != os.getpid():
            sys.settrace(None)
            return None
        if isinstance(paused := frame.f_trace, _Paused):
            self._follow(frame).own_marks = paused.marks
            return self._on_line
        at, function = _user_frame(frame.f_back), self._follower.function(code)
        if is_comprehension(code) or stepping.is_rewritten(code):
            self._plain[id(code)] = len(self._follower.marks.names)
            return None
        if (caller := self._scopes.get(at)) and at:
            with self._safely(caller):
                given = caller.arguments_at(self._position(at))
                if code.co_flags & inspect.CO_GENERATOR:
                    caller.look_ahead()
        if code.co_flags & inspect.CO_GENERATOR:
            given = function.arguments
        elif at is None:  # A thread has started it, with arguments that were not followed.
            sources, variables = self._follower.sources, frames.variables_of(frame)
            marks = {"rank": sources.rank, "local_rank": sources.local_rank}
            if sources.is_spawned and code.co_argcount:
                marks.setdefault(code.co_varnames[0], sources.local_rank)
            given = Arguments([], {n: v for n, v in marks.items() if matches(v, variables.get(n))})
        if not ((given and given.marked) or function.is_concerned):
            frame.f_trace_lines = False
            if not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
                self._plain[id(code)] = len(self._follower.marks.names)
            return self._on_return if caller and caller.statement else None
        scope = self._follow(frame)
        if given and given.marked:
            with self._safely(scope):
                scope.take(given)
        return self._on_line

    def _follow(self, frame: FrameType) -> Scope:
        if frame not in self._scopes:
            self._scopes[frame] = Scope(self._follower, _Running(frame, self._scopes))
            frame.f_trace, frame.f_trace_lines = self._on_line, True
        return self._scopes[frame]

    @staticmethod
    def _position(frame: FrameType) -> Position:
        return _positions(id(frame.f_code), frame.f_code)[frame.f_lasti // 2]

    def _on_line(self, frame: FrameType, event: str, value: Any) -> Hook | None:
        if (scope := self._scopes.get(frame)) is None:
            return None
        if event == "line" and not (scope.is_idle and frame.f_lineno not in scope.function.lines()):
            with self._safely(scope):
                scope.go_to(frame.f_lineno)
        elif event == "return":
            with self._safely(scope):
                del self._scopes[frame]
                scope.finish()
                self._deliver(frame, self._result(scope, frame.f_code, value))
        if self._known_names != len(self._follower.marks.names):
            self._follow_running(frame)
        return self._on_line if event != "return" else _Paused(scope.own_marks)

    def _result(self, scope: Scope, code: CodeType, live: Any) -> Any:
        if not (is_marked(scope.returned) and matches(scope.returned, live)):
            return live
        self._follower.marks.put_result(code.co_name, scope.returned)
        return scope.returned

    def _follow_running(self, frame: FrameType) -> None:
        """Follow the callers that use a name which has got its first mark since they started."""
        self._known_names = len(self._follower.marks.names)
        for each in list(frames.outwards(frame))[1:]:
            if self._can_follow(each) and self._follower.function(each.f_code).is_concerned:
                self._follow(each)

    @staticmethod
    def _can_follow(frame: FrameType) -> bool:
        code = frame.f_code
        is_own_code = not (is_comprehension(code) or stepping.is_rewritten(code))
        return is_own_code and frames.is_user_file(code.co_filename)

    def _on_return(self, frame: FrameType, event: str, value: Any) -> Hook:
        """Pass on the result of a function that is not followed, and mark that of a source."""
        if event != "return":
            return self._on_return
        if (source := self._sources.get(id(frame.f_code))) and value is not None:
            value = self._marked(source, frame, value)
        if is_marked(value) or frame.f_back in self._scopes:
            self._deliver(frame, value)
        return self._on_return

    def _marked(self, source: Source, frame: FrameType, live: Any) -> Any:
        """Return the mark for what a source returns, if the user's code has called it."""
        if (asker := frames.asker_of(frame)) is None or not self._can_follow(asker):
            return live
        caller, arguments = self._scopes.get(asker), dict(frames.variables_of(frame))
        with self._safely(frames.source_name(frames.file_of(asker), asker.f_lineno)):
            if given := caller and caller.arguments_at(self._position(asker)):
                named = zip(frame.f_code.co_varnames, given.positional, strict=False)
                marks = dict(named) | given.keywords
                arguments.update(
                    each
                    for each in marks.items()
                    if each[0].endswith("_rank") and is_marked(each[1])
                )
            if is_marked(mark := source(arguments)) and matches(mark, live):
                return mark
        return live

    def _deliver(self, frame: FrameType, value: Any) -> None:
        """Give a function's result to the statement that has called it."""
        if frame.f_code.co_name == "__init__" and frame.f_back in self._scopes:
            value = frames.variables_of(frame).get("self", UNKNOWN)
        at = frames.asker_of(frame) if is_marked(value) else frame.f_back
        if is_marked(value) and at and self._can_follow(at):
            self._follow(at).begin(at.f_lineno)
        if at and (caller := self._scopes.get(at)) and caller.statement:
            position = self._position(at)
            if is_marked(value) or not matches(caller.results.get(position, 0j), value):
                caller.results[position] = kept(value)

    def _on_compiled(self, step: stepping.Stepping, event: str) -> None:
        if not frames.is_user_file(step.code.co_filename) or is_comprehension(step.code):
            return
        outer = next(step.callers(), None)
        caller = self._scopes.get(outer or (at := _user_frame(sys._getframe())))
        if event == "call":
            self._scopes[step] = Scope(self._follower, _Compiled(step, self._scopes))
        scope = self._scopes[step]
        with self._safely(scope):
            if event == "call":
                if outer is None:
                    scope.own_marks = self._compiled_marks.setdefault(step.code.co_filename, {})
                    scope.function.variables.update(scope.own_marks)
                position = outer.position if outer else at and self._position(at)
                if caller and position and (given := caller.arguments_at(position)):
                    scope.take(given)
            elif event == "line" and (scope.own_marks or scope.function.is_concerned):
                scope.go_to(step.line)
            elif event == "return":
                del self._scopes[step]
                scope.finish()
                result = self._result(scope, step.code, step.result())
                if outer and caller and (is_marked(result) or caller.statement):
                    caller.begin(outer.line)
                    caller.results[outer.position] = kept(result)
