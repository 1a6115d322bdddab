"""The requests that the caller sends to its forks, and their results.

A task is plain data, so the caller can make one without torch. The module that does the work
registers a function for its type with ``performing.perform``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from meshtrace.ir import Collective, Finding, Graph
from meshtrace.ir.layout import GroupMade
from meshtrace.ir.lineage import Lineage
from meshtrace.ir.tape import Tape
from meshtrace.ir.traces import BalancedSize
from meshtrace.worker.packing import Packed
from meshtrace.worker.workloads import Command, Outline

Result = TypeVar("Result")


class Task(Generic[Result]):
    """A request whose answer is a ``Result``."""


@dataclass(frozen=True)
class Seat:
    """A rank's place among its peers."""

    mesh: Mapping[str, int]
    rank: int
    #: How long to wait for real peers; None where they are fake.
    timeout: float | None = None


class LoadedFile(NamedTuple):
    outlines: list[Outline]
    #: The names of workloads that the file holds, and that were not chosen.
    other_names: list[str]


@dataclass(frozen=True)
class LoadFile(Task[LoadedFile]):
    """Run a file, and keep its workloads, or only the one with ``name``."""

    path: Path
    name: str | None
    options: Mapping[str, object]


@dataclass(frozen=True)
class LoadPacked(Task[None]):
    """Keep a workload or a function of the caller's under ``name``."""

    name: str
    value: Packed[object]


@dataclass(frozen=True)
class AskTorchRelease(Task[str]):
    pass


@dataclass(frozen=True, kw_only=True)
class JobFacts:
    """What only a rank of a job can tell."""

    steps: int
    backwards: int
    made_a_group: bool
    #: Whether it was stopped after its last step, and did not end by itself.
    was_stopped: bool
    mesh: dict[str, int]
    mesh_ranks: tuple[int, ...] | None


@dataclass(frozen=True, kw_only=True)
class RankTrace:
    """What one rank saw."""

    torch: str
    collectives: tuple[Collective, ...]
    graphs: tuple[Graph, ...]
    findings: tuple[Finding, ...]
    modules: tuple[str, ...]
    disputed_axes: tuple[str, ...]
    #: The first line that asked for its position, and the axes along which any did.
    rank_read: str | None
    axes_read: tuple[str, ...]
    #: Ranks whose shards have other sizes, or that are in groups of their own.
    other_ranks: tuple[int, ...]
    groups_made: tuple[GroupMade, ...]
    backend: str | None
    #: False if it was stopped, because it waited for a peer that would never answer.
    finished: bool = True
    stand_ins: tuple[BalancedSize, ...] = ()
    job: JobFacts | None = None
    lineage: Lineage | None = None
    tape: Tape | None = None


@dataclass(frozen=True)
class TraceRank(Task[RankTrace]):
    name: str
    seat: Seat
    measures: bool = False


@dataclass(frozen=True)
class TraceLinkedRank(Task[RankTrace]):
    """Trace a program on a fake rank that exchanges values with its peers."""

    name: str
    seat: Seat
    #: The ranks that are traced from the start.
    first_ranks: tuple[int, ...]
    measures: bool = False


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What a launcher would start."""

    #: The script's absolute path, or the name of a module.
    script: str
    is_module: bool
    arguments: tuple[str, ...]
    nodes: int
    ranks_per_node: int
    #: The launcher's variables that depend on neither rank nor size. Empty with no launcher.
    environment: dict[str, str]
    #: Whether each rank sees one GPU alone, and whether it gets ``--local-rank`` as an argument.
    hides_other_gpus: bool
    passes_local_rank: bool

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def gpus(self) -> int:
        """How many a rank sees."""
        return 1 if self.hides_other_gpus else self.ranks_per_node


@dataclass(frozen=True)
class ReadLaunch(Task[Launch]):
    command: Command


@dataclass(frozen=True)
class TraceJobRank(Task[RankTrace]):
    command: Command
    launch: Launch
    rank: int
    first_ranks: tuple[int, ...]
    measures: bool = False


@dataclass(frozen=True)
class RealJobRank:
    """What a rank needs to run a job on gloo."""

    command: Command
    launch: Launch
    #: The most bytes of weights that the rank may build.
    room: int
    seat: Seat


@dataclass(frozen=True)
class TraceRealJobRank(Task[RankTrace]):
    rank: RealJobRank


@dataclass(frozen=True)
class MeasureWeights(Task[int]):
    """Find the bytes of a program's weights and inputs, unsharded, without allocating them."""

    name: str


@dataclass(frozen=True)
class CallFunction(Task[Packed[Result]]):
    """Call a loaded function of the mesh on a real rank."""

    name: str
    seat: Seat


@dataclass(frozen=True)
class RunProbe(Task[bool | str]):
    """Run the function of this name in ``probes`` on a real rank."""

    name: str
    seat: Seat


#: Makes the same request of each rank.
ForEachSeat = Callable[[Seat], Task[Result]]
Backend = Literal["eager", "aot_eager", "inductor"]
