"""A script's process groups, which say that they are what it asked for, on a backend of ours."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist

from meshtrace._torch import c10d, patches
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.machine.network.fake_works import works_that_finish

Function = Callable[..., Any]
_NCCL_TIMEOUT = timedelta(minutes=10)


def _launched(variable: str) -> int:
    """Return a launcher's variable. A process that no launcher started is rank 0 of 1."""
    return int(os.getenv(variable, int(variable == "WORLD_SIZE")))


class LaunchedGroups:
    def __init__(
        self,
        backend: Literal["fake", "gloo"],
        new_store: Callable[[], dist.Store],
        *,
        has_gpus: bool,
    ) -> None:
        self._backend, self._new_store, self._has_gpus = backend, new_store, has_gpus
        #: C++ holds a store without its Python half, which must outlive it.
        self._stores: list[dist.Store] = []
        self.was_initialised = False

    def _store(self, *_: object, **__: object) -> dist.Store:
        self._stores.append(self._new_store())
        return self._stores[-1]

    def _rendezvous(
        self, url: str, rank: int = -1, world_size: int = -1, **_: object
    ) -> Iterator[tuple[dist.Store, int, int]]:
        yield self._store(), _launched("RANK"), _launched("WORLD_SIZE")

    def _initialising(self, original: Function) -> Function:
        def init_process_group(*args: object, **kwargs: Any) -> None:
            given = c10d.bind_init_arguments(args, kwargs)
            for name, variable in (("rank", "RANK"), ("world_size", "WORLD_SIZE")):
                if given.get(name, -1) not in (-1, _launched(variable)):
                    raise UsageError(
                        f"init_process_group is given {name}={given[name]}, and the launcher's "
                        f"{variable} is {_launched(variable)}"
                    )
            if "nccl" in (given.get("backend") or "") and not self._has_gpus:
                raise UsageError('the script asks for NCCL, and device="cpu" gives it no GPU')
            device = given.pop("device_id", None)
            if self._has_gpus and given.get("backend") is None:
                given["backend"] = "nccl"
            original(**given)
            self.was_initialised = True
            if device is not None:
                c10d.EAGER_GROUPS.add(dist.group.WORLD)
                warnings.filterwarnings("ignore", r"barrier\(\): using the device under current")

        return init_process_group

    def _making(self, original: Function) -> Function:
        def helper(
            size: int, rank: int, ranks: list[int], asked: str, *args: object, **kwargs: object
        ) -> object:
            options = c10d.fake_group_options() if self._backend == "fake" else None
            kwargs |= {"backend_options": options, "device_id": None}
            group, store = original(size, rank, ranks, dist.Backend(self._backend), *args, **kwargs)
            if isinstance(group, dist.ProcessGroup):
                c10d.rename_backend(group, "gloo" if asked == "undefined" else asked)
                if dist.is_initialized() and dist.group.WORLD in c10d.EAGER_GROUPS:
                    c10d.EAGER_GROUPS.add(group)
            return group, store

        return helper

    def installed(self) -> AbstractContextManager[None]:
        if self._backend == "fake":
            c10d.register_fake_backend()
        groups = patches.LAUNCHED_GROUPS
        return together(
            groups.applied_at("rendezvous", lambda _: self._rendezvous),
            groups.applied_at("TCPStore", lambda _: self._store),
            groups.applied_at("init_process_group", self._initialising),
            groups.applied_at("split_group", lambda _: c10d.split_fake_group),
            groups.applied_at("default_pg_nccl_timeout", lambda known: known or _NCCL_TIMEOUT),
            groups.applied_at("is_nccl_available", lambda _: lambda: self._has_gpus),
            groups.applied_at("_device_types", lambda _: property(c10d.devices_asked_for)),
            patches.SIDE_GROUPS.applied(self._making),
            works_that_finish() if self._backend == "fake" else nullcontext(),
        )
