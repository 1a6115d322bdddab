"""What is switched on, and switching it all off."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from meshtrace._torch.compiler import reset_code_caches
from meshtrace._torch.patching import until_exit
from meshtrace._torch.version import require_supported_torch
from meshtrace.sharding.rules import Op, Rows, registered_rule
from meshtrace.sharding.search import plan_search
from meshtrace.sharding.views import view_rules

_lock = threading.RLock()
_rules = until_exit()
_parts = {"views": until_exit(), "search": until_exit()}
_on: set[str] = set()


def register_rule(op: Op, rows: Rows, *, replace: bool = False) -> None:
    """Tell DTensor how an op may be sharded along one mesh axis, until ``uninstall()``.

    Args:
        op: An ATen op or a custom op.
        rows: Strings such as ``"S(1), S(0) -> P"``, inputs first, or a function of the op's
            arguments that gives them. The function gets a TensorInfo in place of each tensor.
        replace: Whether to replace a rule that the op already has.

    Raises:
        UsageError: If a row is malformed, DTensor would never use the rule, or the op has a rule
            and ``replace`` is false.

    Example:
        >>> from torch.distributed.tensor import DTensor, Shard
        >>> meshtrace.sharding.register_rule(torch.ops.aten.sin, ["S(0) -> S(0)"], replace=True)
        >>> DTensor.from_local(torch.ones(2), mesh["tp"], [Shard(0)]).sin().placements
        (Shard(dim=0),)
    """
    require_supported_torch()
    with _lock:
        _rules.enter_context(registered_rule(op, rows, replacing=replace))
        reset_code_caches()  # Compiled code has the old decisions baked in.


def install(views: bool = True, search: bool = True) -> None:
    """Switch each part on or off. Calling it again with the same arguments changes nothing.

    Args:
        views: Views and reshapes leave data in place whenever some placement allows it.
        search: An op's plan is found by search. It is the plan that torch's enumeration chooses.

    Example:
        >>> from torch.distributed.tensor import DTensor, Shard
        >>> meshtrace.sharding.install()
        >>> columns = DTensor.from_local(torch.ones(2, 6), mesh["tp"], [Shard(1)])
        >>> columns.view(24).view(2, 12).placements
        (Shard(dim=1),)
    """
    require_supported_torch()
    _switch("views", views, view_rules)
    _switch("search", search, plan_search)


def uninstall() -> None:
    """Restore stock torch, dropping the rules from ``register_rule`` too.

    Example:
        >>> meshtrace.sharding.install(search=False)
        >>> meshtrace.sharding.uninstall()
    """
    with _lock:
        for part in reversed(_parts.values()):
            part.close()
        _on.clear()
        _rules.close()
        reset_code_caches()


def _switch(name: str, on: bool, start: Callable[[], AbstractContextManager[None]]) -> None:
    with _lock:
        if on == (name in _on):
            return
        if on:
            _parts[name].enter_context(start())
            _on.add(name)
        else:
            _parts[name].close()
            _on.remove(name)
        reset_code_caches()
