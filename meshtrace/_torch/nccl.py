"""Which of torch's NCCL backends a group has, and when that makes its communicators.

torch has two: ``ProcessGroupNCCL``, and ``ProcessGroupNCCL2``, which is the default from 2.15.
This follows ``_new_process_group_helper`` of each release.
"""

import os
import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from meshtrace._torch import version
from meshtrace.ir.collective import Backend

#: The first and the last release that know a name.
_RELEASES = {
    "nccl2": ((2, 14), None),
    "nccl-lazy": ((2, 14), None),
    "nccl-legacy": ((2, 14), (2, 15)),
}
_release = cache(version.torch_version)


@dataclass(frozen=True, slots=True)
class Nccl:
    """The NCCL backend of one group."""

    #: As the script wrote it, such as ``nccl`` or ``nccl-lazy``.
    name: str
    is_nccl2: bool
    #: The only GPU whose tensors it takes, if it is bound to one.
    device: torch.device | None
    #: Whether its communicator is made with the group, and not by its first call.
    is_eager: bool

    @property
    def rules(self) -> Backend:
        if self.name == "nccl-lazy" or not (self.is_nccl2 or self.is_eager):
            return "nccl-eager-pairs" if self.is_eager else "nccl"
        return "nccl-eager" if self.is_eager else "nccl-shared"


#: The groups that run on a backend of ours, and stand for NCCL groups.
STOOD_IN_FOR: weakref.WeakKeyDictionary[Any, Nccl] = weakref.WeakKeyDictionary()


def name_in(backend: str) -> str | None:
    """Return the NCCL backend that a backend string names.

    >>> name_in("cpu:gloo,cuda:nccl"), name_in("NCCL-lazy"), name_in("gloo")
    ('nccl', 'nccl-lazy', None)
    """
    names = (each.removeprefix("cuda:") for each in backend.lower().split(","))
    return next((name for name in names if name.startswith("nccl")), None)


def is_unknown(name: str) -> bool:
    """Return whether only other releases of torch have a backend, and no plugin supplies it."""
    first, last = _RELEASES.get(name, (_release(), None))
    is_built_in = first <= _release() <= (last or _release())
    return not is_built_in and name.upper() not in dist.Backend._plugins


def _is_nccl2(name: str) -> bool:
    if name != "nccl":
        return name in ("nccl2", "nccl-lazy")
    wish = os.getenv("TORCH_DIST_USE_NCCL2")
    chosen = {(2, 14): wish == "1", (2, 15): wish != "0"}
    return chosen.get(_release(), _release() > (2, 15))


def _asks_for_lazy_init(options: object) -> bool:
    return _release() >= (2, 15) and bool(getattr(options, "lazy_init", False))


def planned(name: str, device: torch.device | None, options: object, own_gpu: int) -> Nccl:
    """Return the backend that torch would make, given a ``device_id`` and ``pg_options``.

    From 2.15, ProcessGroupNCCL2 binds itself to ``own_gpu`` if it is given no device.
    """
    is_nccl2 = _is_nccl2(name)
    if device is None and is_nccl2 and _release() >= (2, 15):
        device = torch.device("cuda", own_gpu)
    is_deferred = is_nccl2 and _asks_for_lazy_init(options)
    return Nccl(name, is_nccl2, device, is_eager=device is not None and not is_deferred)


def nccl_of(group: dist.ProcessGroup) -> Nccl | None:
    """Return the NCCL backend that a group has or stands for."""
    if group in STOOD_IN_FOR:
        return STOOD_IN_FOR[group]
    if (name := name_in(dist.get_backend_config(group))) is None:
        return None
    options = getattr(group._get_backend(torch.device("cuda")), "options", None)
    return planned(name, group.bound_device_id, options, own_gpu=0)


def joins_a_split(world: Nccl, name: str | None, options: object, *, is_member: bool) -> bool:
    """Return whether ``new_group`` makes a rank split the default group's communicator.

    Before 2.15 the ranks outside the new group do so even if that is not an NCCL group.
    """
    if not world.is_eager or _asks_for_lazy_init(options):
        return False
    if _release() >= (2, 15):
        return name == world.name
    return name is not None or not is_member
