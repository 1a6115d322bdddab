"""Where Dynamo hands over a graph, breaks one, or compiles a frame again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType
from typing import Any

from torch._dynamo import convert_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import TracingContext

from meshtrace._compat.patching import patch, together


def watching_dynamo(
    compile: Callable[[CodeType, str, Any, list[Any]], Callable[..., Any]],
    graph_break: Callable[[str, Sequence[Any]], None],
    recompile: Callable[[CodeType, Sequence[str]], None],
) -> AbstractContextManager[None]:
    """``compile`` gets the frame's code, the name of the backend that it replaces, and its input.

    ``set_stance(force_backend=...)`` would be public, but it forgets ``fullgraph=True``, and it
    also forces AOT on the helpers that torch compiles with the ``eager`` backend.
    """

    def swap_backend(original: Callable[..., Any]) -> Callable[..., Any]:
        def call_user_compiler(output: Any, module: Any, inputs: list[Any]) -> Any:
            chosen = output.compiler_fn
            if output.export:
                return original(output, module, inputs)
            name = getattr(chosen, "__name__", "")
            output.compiler_fn = partial(compile, output.root_tx.f_code, name)
            try:
                return original(output, module, inputs)
            finally:
                output.compiler_fn = chosen

        return call_user_compiler

    def see_breaks(original: Callable[..., None]) -> Callable[..., None]:
        def log_graph_break(tx: Any, code_options: Any, reason: str, exc: Any) -> None:
            if not exc.logged:
                stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
                graph_break(getattr(exc, "gb_type", None) or str(exc).split("\n")[0], stack)
            original(tx, code_options, reason, exc)

        return log_graph_break

    def see_recompiles(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
        def get_reasons(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
            reasons = original(entries, frame, *args, **kwargs)
            recompile(frame.f_code, reasons)
            return reasons

        return get_reasons

    return together(
        patch("capture-backend", OutputGraph, "call_user_compiler", swap_backend),
        patch("graph-breaks", InstructionTranslatorBase, "log_graph_break", see_breaks),
        patch(
            "recompiles", convert_frame, "get_and_maybe_log_recompilation_reasons", see_recompiles
        ),
    )
