"""Named, reversible changes to torch. docs/patches.md lists them all."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_INHERITED = object()


def is_skipped(name: str) -> bool:
    """A way out if a patch gets in the way, and how tests show what each patch is for."""
    return name in os.environ.get("MESHTRACE_SKIP_PATCHES", "").split(",")


@contextmanager
def patch(name: str, owner: object, attribute: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Inside the block, ``owner.attribute`` is ``wrap(original)``; None if there was none."""
    if is_skipped(name):
        yield
        return
    saved = vars(owner).get(attribute, _INHERITED)
    replacement = wrap(getattr(owner, attribute, None))
    if isinstance(inspect.getattr_static(owner, attribute, None), staticmethod):
        replacement = staticmethod(replacement)
    setattr(owner, attribute, replacement)
    try:
        yield
    finally:
        if saved is _INHERITED:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, saved)


@contextmanager
def together(*contexts: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
