"""What to run: a script, the ranks that run it, their machine, and what watches them.

All of it is plain data, so the calling process can make a Plan without loading torch.
"""

import dataclasses
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Template
from typing import Any

from meshtrace.ir.budget import Policy
from meshtrace.machine.specs import GPUS_PER_HOST, Machine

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
class Launch:
    """The ranks that a launcher would start, with their variables and arguments."""

    nodes: int = 1
    ranks_per_node: int = 1
    #: The script and its arguments. Empty leaves ``sys.argv`` as it is.
    argv: tuple[str, ...] = ()
    #: The variables that all ranks share. With None there is no launcher, and none are set.
    variables: Mapping[str, str] | None = None
    #: Whether each rank sees one GPU alone, and whether it gets ``--local-rank`` as an argument.
    hides_other_gpus: bool = False
    passes_local_rank: bool = False
    #: A host has one GPU for each of its ranks, and no fewer than this.
    least_gpus: int = 1

    @classmethod
    def of_mesh(cls, mesh: Mapping[str, int]) -> "Launch":
        """Return one rank for each place in the mesh, on as few hosts of eight GPUs as divide."""
        world = math.prod(mesh.values())
        per_node = max(count for count in range(1, GPUS_PER_HOST + 1) if not world % count)
        nodes = world // per_node
        return cls(nodes=nodes, ranks_per_node=per_node, variables={}, least_gpus=GPUS_PER_HOST)

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def gpus(self) -> int:
        """How many GPUs a host has."""
        return max(self.ranks_per_node, self.least_gpus)

    def variables_of(self, rank: int) -> dict[str, str]:
        node, local = divmod(rank, self.ranks_per_node)
        own = {
            "WORLD_SIZE": self.world_size,
            "ROLE_WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": self.ranks_per_node,
            "GROUP_WORLD_SIZE": self.nodes,
            "RANK": rank,
            "ROLE_RANK": rank,
            "GROUP_RANK": node,
            "LOCAL_RANK": 0 if self.hides_other_gpus else local,
        }
        if self.hides_other_gpus:
            own["CUDA_VISIBLE_DEVICES"] = local
        if self.variables is None:
            return {}
        return {**self.variables, **{name: str(value) for name, value in own.items()}}

    def argv_of(self, rank: int) -> list[str]:
        local = rank % self.ranks_per_node
        argv = [Template(word).safe_substitute(local_rank=local) for word in self.argv]
        if self.passes_local_rank:
            argv.insert(1, f"--local-rank={local}")
        return argv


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
        launch = dataclasses.replace(self.launch, nodes=1, ranks_per_node=1)
        return dataclasses.replace(self, launch=launch)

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
    #: Among gloo peers: the file where they meet, the seconds to wait for them, and the most bytes
    #: of weights to build.
    store: str = ""
    timeout: float = 0.0
    room: int | None = None
