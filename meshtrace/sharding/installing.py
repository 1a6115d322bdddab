"""What is switched on, and switching it all off."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from meshtrace._torch.compiler import reset_code_caches
from meshtrace._torch.version import require_supported_torch
from meshtrace.sharding.rules import Op, Rows, registered_rule
from meshtrace.sharding.search import plan_search
from meshtrace.sharding.views import view_rules

_lock = threading.RLock()
_rules = ExitStack()
_parts: dict[str, ExitStack] = {}


def register_rule(op: Op, rows: Rows, *, replace: bool = False) -> None:
    """Tell DTensor how an op may be sharded along one mesh axis, until ``uninstall()``.

    ``rows`` are strings such as ``"S(1), S(0) -> P"``, inputs first, or a function of the op's
    arguments that gives them. It gets a TensorInfo in place of each tensor.
    """
    require_supported_torch()
    with _lock:
        _rules.enter_context(registered_rule(op, rows, replacing=replace))
        reset_code_caches()  # Compiled code has the old decisions baked in.


def install(views: bool = True, search: bool = True) -> None:
    """Switch each part on or off. Calling it again with the same arguments changes nothing."""
    require_supported_torch()
    _switch("views", views, view_rules)
    _switch("search", search, plan_search)


def uninstall() -> None:
    """Restore stock torch, dropping the rules from ``register_rule`` too."""
    with _lock:
        while _parts:
            _parts.popitem()[1].close()
        _rules.close()
        reset_code_caches()


def _switch(name: str, on: bool, start: Callable[[], AbstractContextManager[None]]) -> None:
    with _lock:
        if on == (name in _parts):
            return
        if on:
            stack = ExitStack()
            stack.enter_context(start())
            _parts[name] = stack
        else:
            _parts.pop(name).close()
        reset_code_caches()
