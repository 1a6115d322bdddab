"""All that is known about one step of one program."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import Literal

import msgspec

from meshtrace.errors import UsageError
from meshtrace.ir.budget import Policy
from meshtrace.ir.collective import Collective, Phase
from meshtrace.ir.finding import Finding
from meshtrace.ir.notation import explain_schedule
from meshtrace.ir.selection import Selection
from meshtrace.ir.words import format_mesh, format_ranks

TRACE_FORMAT = 1
GraphKind = Literal["dynamo", "aot_forward", "aot_backward", "export"]


class Graph(msgspec.Struct, frozen=True, kw_only=True):
    """The normalised text of one graph, subgraphs included."""

    kind: GraphKind
    #: Compiled regions count from 0 on each rank, in the order that they were compiled.
    region: int
    ranks: tuple[int, ...]
    source: str | None = None
    text: str

    def __str__(self) -> str:
        return self.text


class Schedule(msgspec.Struct, frozen=True):
    """The collectives that each of ``ranks`` runs, in order."""

    ranks: tuple[int, ...]
    collectives: tuple[Collective, ...]
    #: False if the ranks were stopped, so that this is only how their schedule begins.
    finished: bool = True
    #: The names of these ranks' modules, those with no collective too.
    modules: tuple[str, ...] = ()


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    format: int = TRACE_FORMAT
    program: str
    #: The stem of the program's file, which names the folder of its goldens.
    origin: str | None = None
    #: The line that defines the program.
    source: str | None = None
    torch: str | None = None
    mesh: dict[str, int]
    #: The rank at each place of the mesh, if they are not in order.
    mesh_ranks: tuple[int, ...] | None = None
    traced_ranks: tuple[int, ...]
    #: A rank that failed has no schedule.
    schedules: tuple[Schedule, ...]
    findings: tuple[Finding, ...] = ()
    #: The program's own, kept so that a saved trace is judged alike.
    policy: Policy = Policy()
    #: None when the graphs were not kept.
    graphs: tuple[Graph, ...] | None = None

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    def with_findings(self, findings: Iterable[Finding]) -> "Trace":
        """A copy with more findings. Those that it has already are not added again."""
        merged = tuple(dict.fromkeys((*self.findings, *findings)))
        return msgspec.structs.replace(self, findings=merged)

    def without_graphs(self) -> "Trace":
        return msgspec.structs.replace(self, graphs=None)

    def collectives(
        self,
        kind: str | None = None,
        axis: str | None = None,
        phase: Phase | None = None,
        module: str | None = None,
        *,
        rank: int | None = None,
    ) -> Selection:
        """The collectives of one rank that pass every filter, in run order.

        ``module`` takes a module and all below it; ``*`` stands for one part of a name.
        ``rank`` defaults to the lowest traced rank.
        """
        wanted = min(self.traced_ranks, default=0) if rank is None else rank
        for schedule in self.schedules:
            if wanted in schedule.ranks:
                return Selection(schedule.collectives, self.mesh, schedule.modules).where(
                    kind, axis, phase, module
                )
        reasons = "".join(f"\n{finding}" for finding in self.errors)
        raise UsageError(
            f"{self.program} has no schedule for rank {wanted}; "
            f"the traced ranks are {format_ranks(self.traced_ranks)}.{reasons}"
        )

    def __str__(self) -> str:
        lines = [
            f"{self.program}  mesh {format_mesh(self.mesh)}  "
            f"traced ranks {format_ranks(self.traced_ranks)} of {self.world_size}"
        ]
        for schedule in self.schedules:
            if len(self.schedules) > 1:
                lines.append(f"ranks {format_ranks(schedule.ranks)}")
            lines += explain_schedule(schedule.collectives)
        return "\n".join([*lines, *map(str, self.findings)])


def merge_schedules(
    by_rank: Mapping[int, tuple[Collective, ...]], unfinished: Container[int] = ()
) -> tuple[Schedule, ...]:
    """One schedule for each set of ranks whose collectives are equal in every field."""
    ranks: dict[tuple[tuple[Collective, ...], bool], list[int]] = {}
    for rank in sorted(by_rank):
        ranks.setdefault((by_rank[rank], rank not in unfinished), []).append(rank)
    return tuple(Schedule(tuple(members), *key) for key, members in ranks.items())


def merge_graphs(graphs: Iterable[Graph]) -> tuple[Graph, ...]:
    ranks: dict[Graph, list[int]] = {}
    for graph in graphs:
        ranks.setdefault(msgspec.structs.replace(graph, ranks=()), []).extend(graph.ranks)
    return tuple(
        msgspec.structs.replace(graph, ranks=tuple(sorted(members)))
        for graph, members in ranks.items()
    )
