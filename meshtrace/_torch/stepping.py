"""Dynamo's way through a function, told as Python's hook for debuggers would tell it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables.lazy import LazyVariableTracker

from meshtrace._torch import patches

_ATTRIBUTE = "_meshtrace_stepping"


def is_rewritten(code: CodeType) -> bool:
    """Return whether Dynamo has made this code, to run a compiled graph in a function's place."""
    return code in orig_code_map


def before_each_compile(action: Callable[[], None]) -> None:
    callback_handler.register_start_callback(lambda _: action())


class Stepping:
    """One call of a function, as Dynamo steps through it. Looking at it adds no guard."""

    def __init__(self, translator: Any, unknown: object) -> None:
        self._translator, self._unknown = translator, unknown
        self.code: CodeType = translator.f_code
        self.globals: dict[str, Any] = translator.f_globals

    @property
    def line(self) -> int:
        return int(self._translator.lineno)

    @property
    def position(self) -> tuple[int | None, int | None]:
        at = self._translator.current_instruction.positions
        return (at.end_lineno, at.end_col_offset) if at else (None, None)

    def callers(self) -> Iterator["Stepping"]:
        translator = self._translator
        while (translator := getattr(translator, "parent", None)) is not None:
            if hasattr(translator, _ATTRIBUTE):
                yield getattr(translator, _ATTRIBUTE)

    def variables(self) -> dict[str, Any]:
        cells = {*self.code.co_cellvars, *self.code.co_freevars}
        return {
            name: self._peek(self._contents(each) if name in cells else each)
            for name, each in self._translator.symbolic_locals.items()
        }

    def result(self) -> Any:
        return self._peek(getattr(self._translator, "symbolic_result", None))

    def _contents(self, cell: Any) -> Any:
        stored = self._translator.output.side_effects.store_attr_mutations.get(cell, {})
        return stored.get("cell_contents", vars(cell).get("pre_existing_contents"))

    def _peek(self, tracker: Any) -> Any:
        if issubclass(type(tracker), LazyVariableTracker):
            if not tracker.is_realized():
                return tracker.peek_value()
            tracker = tracker.unwrap()
        value = getattr(tracker, "__dict__", {}).get("value", self._unknown)
        is_opaque = type(value) is torch._library.fake_class_registry.FakeScriptObject
        return value.real_obj if is_opaque else value


@contextmanager
def watched(see: Callable[[Stepping, str], None], unknown: object) -> Iterator[None]:
    """Call ``see`` with ``"call"``, ``"line"`` and ``"return"``. Python's own hook rests meanwhile.

    ``unknown`` stands for each value that Dynamo has only as a symbol.
    """

    def running(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def run(translator: Any) -> None:
            setattr(translator, _ATTRIBUTE, step := Stepping(translator, unknown))
            see(step, "call")
            try:
                original(translator)
            finally:
                see(step, "return")
                delattr(translator, _ATTRIBUTE)

        return run

    def stepping(original: Callable[[Any, int], None]) -> Callable[[Any, int], None]:
        def starts_line(translator: Any, line: int) -> None:
            original(translator, line)
            if hasattr(translator, _ATTRIBUTE):
                see(getattr(translator, _ATTRIBUTE), "line")

        return starts_line

    hooks = []

    def pause(_: object) -> None:
        hooks.append(sys.gettrace())
        sys.settrace(None)

    callback_handler.register_start_callback(pause)
    callback_handler.register_end_callback(lambda _: sys.settrace(hooks.pop()))
    with (
        patches.COMPILED_LINES.applied_at("run", running),
        patches.COMPILED_LINES.applied_at("starts_line", stepping),
    ):
        yield
