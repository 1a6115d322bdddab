"""Deep copies that keep the identity of meshes."""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from meshtrace._compat.patching import patch, together

T = TypeVar("T")
#: Placements never change, and torch's copy of a norm partial forgets its norm.
#: Fake tensors must share their mode.
_KEPT = (DeviceMesh, dist.ProcessGroup, Placement, FakeTensorMode)
_lock = threading.RLock()


def _keep(_: object) -> Callable[[Any, Any], Any]:
    return lambda self, memo: self


def deepcopy(obj: T) -> T:
    """Copy a spec, an op schema or a whole module, but share its meshes and process groups.

    ``copy.deepcopy`` duplicates a mesh, and the duplicate never learns of meshes that are
    flattened later: it reduces over two axes with two all_reduces, and fails under make_fx.
    """
    keeping = (patch("keep-meshes", cls, "__deepcopy__", _keep) for cls in _KEPT)
    with (
        _lock,
        together(*keeping),
        unset_fake_temporarily(),
        disable_proxy_modes_tracing(),
    ):
        return copy.deepcopy(obj)
