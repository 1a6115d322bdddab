"""Work of torch's that makes no difference to a trace, and that a rank therefore skips."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from meshtrace._torch import patches
from meshtrace._torch.compiler import AOTConfig, any_log_is_on
from meshtrace._torch.patching import together


def _without_text(original: Callable[..., object]) -> Callable[..., object]:
    """AOT prints each graph for a cache entry, which we never write, and for any logs."""

    def log(*args: object) -> object:
        if any_log_is_on() or "TORCH_TRACE" in os.environ:
            return original(*args)
        return original(
            *(dataclasses.replace(a, enable_log=False) if type(a) is AOTConfig else a for a in args)
        )

    return log


def quick_compiles() -> AbstractContextManager[None]:
    return together(
        patches.UNREAD_GRAPH_TEXT.applied(_without_text),
        # Sharing subexpressions pays in guards that run for many steps, and ours run for one.
        patches.PLAIN_GUARDS.applied_at("count", lambda _: lambda self, parts: None),
        patches.PLAIN_GUARDS.applied_at("replace", lambda _: lambda self, part: ([], part)),
    )
