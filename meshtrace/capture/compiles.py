"""Watching Dynamo break graphs and compile frames again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from meshtrace._torch import patches
from meshtrace._torch.compiler import TracingContext
from meshtrace._torch.patching import together
from meshtrace.capture.causes import tagging_nodes
from meshtrace.capture.events import GraphBroke, Recompiled
from meshtrace.capture.stream import Stream


def watching_compiles(stream: Stream) -> AbstractContextManager[None]:
    def see_breaks(original: Callable[..., None]) -> Callable[..., None]:
        def log_graph_break(tx: Any, code_options: object, reason: str, exc: Any) -> None:
            if stream.in_step and not exc.logged:
                stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
                kind = getattr(exc, "gb_type", None) or str(exc).split("\n")[0]
                inlined = [path for path, _ in tx.output.current_tx.nn_module_stack.values()]
                stream.emit(GraphBroke(kind, stack, inlined[-1] if inlined else None))
            original(tx, code_options, reason, exc)

        return log_graph_break

    def see_recompiles(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
        def get_reasons(entries: object, frame: Any, *args: object, **kwargs: object) -> list[str]:
            reasons = original(entries, frame, *args, **kwargs)
            if stream.in_step:
                stream.emit(Recompiled(frame.f_code, reasons))
            return reasons

        return get_reasons

    return together(
        tagging_nodes(),
        patches.GRAPH_BREAKS.applied(see_breaks),
        patches.RECOMPILES.applied(see_recompiles),
    )
