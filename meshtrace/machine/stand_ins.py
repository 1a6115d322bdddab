"""Putting a Machine's stand-ins in place for one rank."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch.distributed as dist

from meshtrace._torch import patches
from meshtrace._torch.patching import together
from meshtrace.capture.higher_order import node_may_communicate
from meshtrace.machine.compiler.backends import Prune
from meshtrace.machine.compiler.shortcuts import shortcuts
from meshtrace.machine.compiler.skeleton import skeleton
from meshtrace.machine.gpu.collectives import futures_on_the_device
from meshtrace.machine.network.checkpoints import partial_checkpoints
from meshtrace.machine.network.combining import Contributors
from meshtrace.machine.network.exchange import Exchange
from meshtrace.machine.network.gloo import Rendezvous
from meshtrace.machine.network.groups import LaunchedGroups, Place
from meshtrace.machine.network.mailbox import Mailbox
from meshtrace.machine.network.payloads import Absence
from meshtrace.machine.network.stores import SharedStore, answering
from meshtrace.machine.packages.installing import gpu_packages
from meshtrace.machine.specs import Machine
from meshtrace.machine.tensors.blanks import unseen_blank
from meshtrace.machine.tensors.cpu_attention import causal_math_attention
from meshtrace.machine.tensors.installing import known_values
from meshtrace.machine.tensors.loaders import without_workers
from meshtrace.machine.tensors.mode import ValuesMode


class StandIns(ABC):
    """What is the same among simulated and gloo peers."""

    #: Cuts a compiled graph down to the nodes that must run. None runs them all.
    prune: Prune | None = None

    def __init__(self, machine: Machine, groups: LaunchedGroups) -> None:
        self.machine, self.groups = machine, groups

    def process_groups(self) -> AbstractContextManager[None]:
        """Inside the block, ``init_process_group`` and ``new_group`` reach the rank's peers."""
        return self.groups.installed()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Inside the block, the rank has its kind of tensors."""
        with ExitStack() as stack:
            stack.enter_context(gpu_packages(self.machine))
            stack.enter_context(causal_math_attention())
            if not self.machine.compiles_for_real:
                stack.enter_context(shortcuts())
            stack.enter_context(self._tensors())
            yield

    @abstractmethod
    def _tensors(self) -> AbstractContextManager[None]: ...


class AmongSimulatedPeers(StandIns):
    """The rank's calls go nowhere, but the values that it knows reach the other traced ranks."""

    def __init__(
        self,
        machine: Machine,
        mailbox: Mailbox,
        place: Place,
        contributors: Contributors,
        give_up: Callable[[Absence], None],
    ) -> None:
        """``give_up`` ends a rank that waits for a payload which will never come, or pauses it."""
        new_store = partial(SharedStore, mailbox, place.world)
        super().__init__(
            machine, LaunchedGroups("fake", new_store, place, has_gpus=machine.has_gpus)
        )
        self.mailbox = mailbox
        self.values = ValuesMode(
            keeps_weights=machine.has_data,
            has_gpus=machine.has_gpus,
            has_placeholders=machine.has_placeholders,
        )
        self.values.peers = self.exchange = Exchange(
            self.values, mailbox, place.rank, contributors, give_up
        )
        #: The ranks of each pipeline that the script has made.
        self.pipelines: list[tuple[int, ...]] = []
        if not machine.has_data:
            self.prune = partial(skeleton, may_communicate=node_may_communicate, blank=unseen_blank)

    def _tensors(self) -> AbstractContextManager[None]:
        return together(
            answering(self.exchange, self.pipelines),
            partial_checkpoints(lambda: self.exchange.heard),
            known_values(self.values),
        )


class AmongGlooPeers(StandIns):
    """Every rank runs, with real weights. gloo carries the tensors of its GPUs too."""

    def __init__(self, machine: Machine, place: Place, rendezvous: Rendezvous) -> None:
        store, numbers = rendezvous.store(), itertools.count()

        def new_store() -> dist.Store:
            return dist.PrefixStore(str(next(numbers)), store)

        super().__init__(
            machine, LaunchedGroups("gloo", new_store, place, has_gpus=machine.has_gpus)
        )
        self._rendezvous = rendezvous

    def process_groups(self) -> AbstractContextManager[None]:
        limit = patches.GROUP_TIMEOUT.applied(lambda _: self._rendezvous.limit)
        return together(super().process_groups(), limit)

    def _tensors(self) -> AbstractContextManager[None]:
        futures = futures_on_the_device() if self.machine.has_gpus else nullcontext()
        return together(without_workers(), futures)
