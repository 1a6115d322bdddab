"""DTensor's sharding propagator, and its caches."""

from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache


def propagator() -> Any:
    return DTensor._op_dispatcher.sharding_propagator


def forget_decisions() -> None:
    """After any change of rules. Clearing only the Python cache would leave the C++ one stale."""
    _clear_sharding_prop_cache()
