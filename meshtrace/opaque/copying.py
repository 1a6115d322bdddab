"""Deep copies that keep the identity of meshes."""

import copy
import threading
from collections.abc import Callable
from typing import TypeVar

from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from meshtrace._torch import patches
from meshtrace._torch.dispatch import unset_fake_temporarily

T = TypeVar("T")
_lock = threading.RLock()


def _copy_is_self(_: object) -> Callable[[T, object], T]:
    return lambda self, memo: self


def deepcopy(obj: T) -> T:
    """Copy deeply, but share meshes and process groups.

    ``copy.deepcopy`` duplicates a mesh, and the duplicate never learns of meshes that are
    flattened later: it reduces over two axes with two all_reduces, and fails under make_fx.

    Args:
        obj: Anything, such as a spec, an op schema or a whole module.

    Returns:
        The copy.

    Example:
        >>> meshtrace.opaque.deepcopy({"mesh": mesh})["mesh"] is mesh
        True
    """
    with (
        _lock,
        patches.KEEP_MESHES.applied(_copy_is_self),
        unset_fake_temporarily(),
        disable_proxy_modes_tracing(),
    ):
        return copy.deepcopy(obj)
