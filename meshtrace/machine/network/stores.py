"""Stores and Works that need no connection, and that answer as the real ones would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch.distributed as dist

from meshtrace._torch import c10d, patches
from meshtrace._torch.patching import after_import
from meshtrace.errors import UsageError
from meshtrace.machine.network.exchange import Exchange
from meshtrace.machine.network.mailbox import Mailbox
from meshtrace.machine.network.payloads import Payload, Values

Function = Callable[..., Any]


class SharedStore(dist.Store):
    """What one traced rank sets, the others get. Each is taken to add what this one does."""

    def __init__(self, mailbox: Mailbox, world_size: int) -> None:
        super().__init__()
        self._mailbox, self._world_size = mailbox, world_size
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._known[key] = data = value.encode() if isinstance(value, str) else bytes(value)
        self._mailbox.post(("store", key), Payload("store", [Values("", (), data)]))

    def get(self, key: str) -> bytes:
        if key not in self._known:
            if not (payloads := self._mailbox.collect(("store", key), None).payloads):
                raise UsageError(f"no traced rank sets the key {key!r}; try --ranks all")
            self._known[key] = (payloads[min(payloads)].values or ())[0].data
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


@contextmanager
def answering(exchange: Exchange, pipelines: list[tuple[int, ...]]) -> Iterator[None]:
    """Deliver a call's values when its Work is waited for, and add each new pipeline's ranks to
    ``pipelines``.
    """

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
