"""What to run: a script, the ranks that run it, their machine, and what watches them.

All of it is plain data, so the calling process can make a Plan without loading torch.
"""

import dataclasses
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshtrace.ir.budget import Policy
from meshtrace.machine.specs import Machine
from meshtrace.tracing.launches import Launch

#: The modules that ``lazy`` has named. The server imports them once, so that no rank has to.
LAZY_MODULES: dict[str, None] = {}


@dataclass(frozen=True)
class Lazy:
    """A function or a class that is imported only in the process that calls it."""

    #: ``module:attribute``
    name: str
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def bind(self, **keywords: object) -> "Lazy":
        return Lazy(self.name, {**self.keywords, **keywords})

    def resolve(self) -> Any:
        return pkgutil.resolve_name(self.name)

    def __call__(self, *args: object) -> Any:
        return self.resolve()(*args, **self.keywords)


def lazy(name: str) -> Lazy:
    """Name something of this package that needs torch, as ``workloads.job_script:run``."""
    name = f"meshtrace.{name}"
    LAZY_MODULES[name.partition(":")[0]] = None
    return Lazy(name)


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    #: Each rank calls it with its ``Rank``.
    script: Lazy
    launch: Launch = field(default_factory=Launch)
    machine: Machine = field(default_factory=Machine)
    observers: tuple[Lazy, ...] = ()
    #: The mesh, if it is known beforehand. Otherwise the script's own is detected.
    mesh: Mapping[str, int] | None = None
    #: How many optimizer steps to detect and run. With None, the script marks its one step itself.
    steps: int | None = None
    #: The step to which the loop is followed after those, among simulated peers.
    until: int = 0
    #: Whether the user's code may open connections.
    network: bool = False
    #: How many copies of its weights a gloo rank needs room for.
    weight_copies: int = 1
    #: The rest only labels the trace.
    origin: str = ""
    source: str | None = None
    policy: Policy = field(default_factory=Policy)

    def on_mesh(self, mesh: Mapping[str, int]) -> "Plan":
        return dataclasses.replace(self, mesh=dict(mesh), launch=Launch.of_mesh(mesh))

    def on_one_rank(self) -> "Plan":
        if self.mesh is not None:
            return self.on_mesh(dict.fromkeys(self.mesh, 1))
        return dataclasses.replace(self, launch=self.launch.on_one_rank())

    def on_gloo(self) -> "Plan":
        return dataclasses.replace(self, machine=self.machine.on_gloo())

    def watched_by(self, *observers: Lazy) -> "Plan":
        return dataclasses.replace(self, observers=(*self.observers, *observers))


@dataclass(frozen=True, kw_only=True)
class RankSpec:
    """What the supervisor tells one rank."""

    plan: Plan
    rank: int
    #: Among simulated peers: the ranks whose values go into the results of collectives.
    contributors: tuple[int, ...] = ()
    #: If it is known: a number for each rank, equal for those that the script treats alike.
    kinds: tuple[int, ...] = ()
    #: Whether more ranks may be chosen by what this one finds.
    is_sample: bool = False
    #: Whether a model's passes may be replayed in later steps, and how long these may take.
    replays: bool = True
    patience: float = 0.0
    #: How many cores its forks may use at once.
    cores: int = 1
    #: Among gloo peers: the file where they meet, the seconds to wait for them, and the most bytes
    #: of weights to build.
    store: str = ""
    timeout: float = 0.0
    room: int | None = None
