"""Process groups and stores that open no connection, and that answer as the real ones would."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch.distributed as dist

from meshtrace._torch import c10d, patches
from meshtrace._torch.importing import after_import
from meshtrace._torch.patching import together
from meshtrace.errors import UsageError
from meshtrace.simulation.fake_backend import works_that_finish
from meshtrace.simulation.linking.exchange import Exchange
from meshtrace.simulation.linking.letters import Letter, Values
from meshtrace.simulation.linking.mailbox import Mailbox

Function = Callable[..., Any]
_NCCL_TIMEOUT = timedelta(minutes=10)


class SharedStore(dist.Store):
    """What one traced rank sets, the others get. Each is taken to add what this one does."""

    def __init__(self, mailbox: Mailbox, world_size: int) -> None:
        super().__init__()
        self._mailbox, self._world_size = mailbox, world_size
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._known[key] = data = value.encode() if isinstance(value, str) else bytes(value)
        self._mailbox.post(("store", key), Letter("store", [Values("", (), data)]))

    def get(self, key: str) -> bytes:
        if key not in self._known:
            if not (letters := self._mailbox.collect(("store", key), None).letters):
                raise UsageError(f"no traced rank sets the key {key!r}; try --ranks all")
            self._known[key] = (letters[min(letters)].values or ())[0].data
        return self._known[key]

    def add(self, key: str, value: int) -> int:
        total = int(self._known.get(key, b"0")) + value * self._world_size
        self.set(key, str(total))
        return total

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._known for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._known.pop(key, None) is not None


class FakeGroups:
    def __init__(self, mailbox: Mailbox, *, has_gpus: bool) -> None:
        self._mailbox, self._has_gpus = mailbox, has_gpus
        #: C++ holds a store without its Python half, which must outlive it.
        self._stores: list[SharedStore] = []
        self.was_initialised = False

    def _store(self, *_: object, **__: object) -> SharedStore:
        self._stores.append(SharedStore(self._mailbox, int(os.environ["WORLD_SIZE"])))
        return self._stores[-1]

    def _rendezvous(
        self, url: str, rank: int = -1, world_size: int = -1, **_: object
    ) -> Iterator[tuple[dist.Store, int, int]]:
        yield self._store(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def _initialising(self, original: Function) -> Function:
        def init_process_group(*args: object, **kwargs: Any) -> None:
            given = c10d.bind_init_arguments(args, kwargs)
            for name, variable in (("rank", "RANK"), ("world_size", "WORLD_SIZE")):
                if given.get(name, -1) not in (-1, int(os.environ[variable])):
                    raise UsageError(
                        f"init_process_group is given {name}={given[name]}, and the launcher's "
                        f"{variable} is {os.environ[variable]}"
                    )
            device = given.pop("device_id", None)
            if self._has_gpus and given.get("backend") is None:
                given["backend"] = "cpu:gloo,cuda:nccl" if device is None else "nccl"
            original(**given)
            self.was_initialised = True
            if device is not None:
                c10d.EAGER_GROUPS.add(dist.group.WORLD)

        return init_process_group

    def _making(self, original: Function) -> Function:
        def helper(
            size: int, rank: int, ranks: list[int], asked: str, *args: object, **kwargs: object
        ) -> object:
            if "nccl" in asked and not self._has_gpus:
                raise UsageError('the script asks for NCCL, and device="cpu" gives it no GPU')
            kwargs |= {"backend_options": c10d.fake_group_options(), "device_id": None}
            group, store = original(size, rank, ranks, dist.Backend("fake"), *args, **kwargs)
            if isinstance(group, dist.ProcessGroup):
                c10d.rename_backend(group, "gloo" if asked == "undefined" else asked)
                if dist.is_initialized() and dist.group.WORLD in c10d.EAGER_GROUPS:
                    c10d.EAGER_GROUPS.add(group)
            return group, store

        return helper

    def installed(self) -> AbstractContextManager[None]:
        c10d.register_fake_backend()
        groups = patches.LAUNCHED_GROUPS
        return together(
            groups.applied_at("rendezvous", lambda _: self._rendezvous),
            groups.applied_at("TCPStore", lambda _: self._store),
            groups.applied_at("init_process_group", self._initialising),
            groups.applied_at("split_group", lambda _: c10d.split_fake_group),
            groups.applied_at("default_pg_nccl_timeout", lambda known: known or _NCCL_TIMEOUT),
            groups.applied_at("is_nccl_available", lambda _: lambda: self._has_gpus),
            patches.SIDE_GROUPS.applied(self._making),
            works_that_finish(),
        )


@contextmanager
def answering(exchange: Exchange, pipelines: list[tuple[int, ...]]) -> Iterator[None]:
    """Waiting for a Work delivers its values. ``pipelines`` gets the ranks of each that is made."""

    def delivering(original: Function) -> Function:
        def wait(work: dist.Work, *args: object, **kwargs: object) -> object:
            exchange.wait_for(work)
            return original(work, *args, **kwargs)

        return wait

    def noting_the_group(original: Function) -> Function:
        def __init__(stage: Any, *args: object, **kwargs: object) -> None:
            original(stage, *args, **kwargs)
            pipelines.append(c10d.members_of(stage.group or dist.group.WORLD))
            exchange.pipeline_start = min(pipelines[-1])

        return __init__

    def stages(module: ModuleType) -> AbstractContextManager[None]:
        return patches.PIPELINE_PEERS.applied(noting_the_group)

    works = patches.DELIVER_VALUES
    with (
        works.applied_at("wait", delivering),
        works.applied_at("is_completed", delivering),
        works.applied_at("get_future", delivering),
        works.applied_at("_source_rank", lambda _: lambda work: exchange.last_sender()),
        after_import("torch.distributed.pipelining", stages),
    ):
        yield
