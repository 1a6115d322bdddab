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
GOLDEN_FORMAT = 2
GraphKind = Literal["dynamo", "aot_forward", "aot_backward", "export"]


class Graph(msgspec.Struct, frozen=True, kw_only=True):
    """The normalised text of one graph, subgraphs included.

    Attributes:
        kind: ``dynamo``, ``aot_forward``, ``aot_backward`` or ``export``.
        region: Compiled regions count from 0 on each rank, in the order that they were compiled.
        ranks: The traced ranks that have this text.
        source: The user's line at which the region starts.
        text: The graph, which ``str()`` also gives.

    Example:
        >>> sorted({graph.kind for graph in trace.graphs})
        ['aot_backward', 'aot_forward', 'dynamo']
    """

    kind: GraphKind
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
    #: Axes whose names a mesh of the model's own gives to other ranks.
    disputed_axes: tuple[str, ...] = ()


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    """All that is known about one step of one program. ``str()`` lists its collectives.

    Attributes:
        format: The version of the format in which a trace is saved.
        golden_format: The newest format of golden whose facts it holds; 1 in older files.
        recorded: Whether it is of a block in a real job, before which other calls may have run.
        program: The program's name.
        origin: The stem of the program's file, which names the folder of its goldens.
        source: The line that defines the program.
        torch: The version of torch that ran it.
        mesh: Axis names to sizes.
        mesh_ranks: The rank at each place of the mesh, if they are not in order.
        traced_ranks: The ranks that were run.
        schedules: The ``collectives`` of each set of ``ranks`` that agree. A rank that failed
            has none.
        findings: The errors and warnings.
        policy: What the program allows, forbids and budgets, so that a saved trace is judged alike.
        graphs: The compiled graphs; None when they were not kept.

    Example:
        >>> trace.program, trace.mesh, trace.world_size, trace.errors
        ('tp_mlp', {'dp': 2, 'tp': 2}, 4, ())
    """

    format: int = TRACE_FORMAT
    golden_format: int = GOLDEN_FORMAT
    recorded: bool = False
    program: str
    origin: str | None = None
    source: str | None = None
    torch: str | None = None
    mesh: dict[str, int]
    mesh_ranks: tuple[int, ...] | None = None
    traced_ranks: tuple[int, ...]
    schedules: tuple[Schedule, ...]
    findings: tuple[Finding, ...] = ()
    policy: Policy = Policy()
    graphs: tuple[Graph, ...] | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks in the mesh, traced or not."""
        return math.prod(self.mesh.values())

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings whose severity is ``error``."""
        return tuple(finding for finding in self.findings if finding.severity == "error")

    def with_findings(self, findings: Iterable[Finding]) -> "Trace":
        """Make a copy with more findings.

        Args:
            findings: What to add. Those that the trace has already are not added again.

        Example:
            >>> len(trace.with_findings([meshtrace.Finding.of("budget", "too much")] * 2).errors)
            1
        """
        merged = tuple(dict.fromkeys((*self.findings, *findings)))
        return msgspec.structs.replace(self, findings=merged)

    def without_graphs(self) -> "Trace":
        """Make a copy that keeps no graphs.

        Example:
            >>> trace.without_graphs().graphs is None
            True
        """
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
        """Select the collectives of one rank.

        Args:
            kind: Such as ``"all_gather"``.
            axis: A mesh axis that the group spans.
            phase: ``"forward"`` or ``"backward"``.
            module: A module and all below it; ``*`` stands for one part of a name.
            rank: A traced rank; by default the lowest.

        Returns:
            Those that pass every filter, in run order.

        Raises:
            UsageError: If a filter is misspelt, or the rank was not traced or failed.

        Example:
            >>> [call.phase for call in trace.collectives("all_reduce", "tp", rank=3)]
            ['forward', 'backward']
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
