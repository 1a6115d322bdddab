"""A script's process groups, which say that they are what it asked for, on a backend of ours."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from meshtrace._torch import c10d, frames, nccl, patches
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.machine.network.fake_works import works_that_finish

Function = Callable[..., Any]
_NCCL_TIMEOUT = timedelta(minutes=10)


class Place(NamedTuple):
    """The number that the launch gives a rank, and the size of its world."""

    rank: int
    world: int


class Split(NamedTuple):
    """A rank's part in splitting an NCCL communicator, which needs all of its members."""

    parent: tuple[int, ...]
    #: The new group that the rank gets. Empty if it gets none.
    ranks: tuple[int, ...]
    source: str | None


class LaunchedGroups:
    def __init__(
        self,
        backend: Literal["fake", "gloo"],
        new_store: Callable[[], dist.Store],
        place: Place,
        *,
        has_gpus: bool,
    ) -> None:
        self._backend, self._new_store, self._has_gpus = backend, new_store, has_gpus
        self._place = place
        #: C++ holds a store without its Python half, which must outlive it.
        self._stores: list[dist.Store] = []
        self.was_initialised = False
        self.splits: list[Split] = []
        #: The group that ``split_group`` is at work on.
        self._parent: dist.ProcessGroup | None = None

    def _store(self, *_: object, **__: object) -> dist.Store:
        self._stores.append(self._new_store())
        return self._stores[-1]

    def _rendezvous(
        self, url: str, rank: int = -1, world_size: int = -1, **_: object
    ) -> Iterator[tuple[dist.Store, int, int]]:
        yield self._store(), *self._place

    def _initialising(self, original: Function) -> Function:
        def init_process_group(*args: object, **kwargs: Any) -> None:
            given = c10d.bind_init_arguments(args, kwargs)
            for name, ours in zip(("rank", "world_size"), self._place, strict=True):
                if given.get(name, -1) not in (-1, ours):
                    raise UsageError(
                        f"init_process_group is given {name}={given[name]}, and this is rank "
                        f"{self._place.rank} of the {self._place.world} that the launcher starts"
                    )
            if self._has_gpus and given.get("backend") is None:
                given["backend"] = "nccl"
            if nccl.name_in(given.get("backend") or "") and not self._has_gpus:
                raise UsageError('the script asks for NCCL, and device="cpu" gives it no GPU')
            device = given.pop("device_id", None)
            original(**given)
            self.was_initialised = True
            world = dist.group.WORLD
            if backend := nccl.name_in(dist.get_backend(world)):
                device = torch.device("cuda", device) if isinstance(device, int) else device
                self._bind(world, backend, device, given.get("pg_options"))
            if device is not None or (backend and nccl.STOOD_IN_FOR[world].device):
                warnings.filterwarnings("ignore", r"barrier\(\): using the device under current")

        return init_process_group

    def _making(self, original: Function) -> Function:
        def helper(
            size: int, rank: int, ranks: list[int], asked: str, *args: object, **kwargs: Any
        ) -> object:
            name, options = nccl.name_in(asked), kwargs.get("backend_options")
            if name and nccl.is_unknown(name):
                raise ValueError(f'torch {torch.__version__} has no backend "{name}". Use "nccl".')
            ours = c10d.fake_group_options() if self._backend == "fake" else None
            changed = kwargs | {"backend_options": ours, "device_id": None}
            backend = dist.Backend(self._backend)
            group, store = original(size, rank, ranks, backend, *args, **changed)
            if is_member := isinstance(group, dist.ProcessGroup):
                c10d.rename_backend(group, "gloo" if asked == "undefined" else asked)
            if not ranks or self._parent is not None:  # Their callers do the rest.
                return group, store
            world = nccl.STOOD_IN_FOR.get(dist.group.WORLD)
            if name and is_member:
                device = kwargs.get("device_id") or (world.device if world else None)
                self._bind(group, name, device, options)
            if world and nccl.joins_a_split(world, name, options, is_member=is_member):
                self._note_split(dist.group.WORLD, ranks if is_member else ())
            return group, store

        return helper

    def _bind(self, group: object, name: str, device: torch.device | None, options: object) -> None:
        on_a_gpu = device if device is not None and device.type == "cuda" else None
        own = int(os.getenv("LOCAL_RANK", self._place.rank)) % max(torch.cuda.device_count(), 1)
        nccl.STOOD_IN_FOR[group] = nccl.planned(name, on_a_gpu, options, own)

    def _split_group(
        self, parent_pg: dist.ProcessGroup | None = None, *args: Any, **kwargs: Any
    ) -> object:
        self._parent = parent = parent_pg or dist.group.WORLD
        try:
            group = c10d.split_fake_group(parent, *args, **kwargs)
        finally:
            self._parent = None
        if known := nccl.STOOD_IN_FOR.get(parent):
            if is_member := isinstance(group, dist.ProcessGroup):
                nccl.STOOD_IN_FOR[group] = replace(known, is_eager=True)
            self._note_split(parent, c10d.members_of(group) if is_member else ())
        return group

    def _note_split(self, parent: object, ranks: Sequence[int]) -> None:
        self.splits.append(Split(c10d.members_of(parent), tuple(ranks), frames.user_line()))

    def installed(self) -> AbstractContextManager[None]:
        if self._backend == "fake":
            c10d.register_fake_backend()
        groups = patches.LAUNCHED_GROUPS
        return together(
            groups.applied_at("rendezvous", lambda _: self._rendezvous),
            groups.applied_at("TCPStore", lambda _: self._store),
            groups.applied_at("init_process_group", self._initialising),
            groups.applied_at("split_group", lambda _: self._split_group),
            groups.applied_at("default_pg_nccl_timeout", lambda known: known or _NCCL_TIMEOUT),
            groups.applied_at("is_nccl_available", lambda _: lambda: self._has_gpus),
            groups.applied_at("_device_types", lambda _: property(c10d.devices_asked_for)),
            patches.SIDE_GROUPS.applied(self._making),
            works_that_finish() if self._backend == "fake" else nullcontext(),
            _backends_calling_groups() if self._backend == "fake" else nullcontext(),
        )


def _backends_calling_groups() -> AbstractContextManager[None]:
    """From torch 2.16 the fake backend is written in Python, and has methods of its own."""
    patch, fake = patches.BACKEND_CALLS, c10d.FakeProcessGroup
    own = (each.attribute for each in patch.targets if each.attribute in vars(fake))
    return together(
        patch.applied(_on_its_group), *(patch.applied_to(fake, name, _on_its_group) for name in own)
    )


def _on_its_group(original: Callable[..., object]) -> Callable[..., object]:
    def call(backend: object, *args: object, **kwargs: object) -> object:
        is_users = frames.is_user_file(frames.file_of(sys._getframe(1)))
        if not is_users or (group := c10d.group_of_backend(backend)) is None:
            return original(backend, *args, **kwargs)
        return getattr(group, original.__name__)(*args, **kwargs)

    return call
