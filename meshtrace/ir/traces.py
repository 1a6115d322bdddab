"""All that is known about one program or job."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import Literal

import msgspec

from meshtrace.errors import UsageError, not_one_of
from meshtrace.ir.budget import Policy
from meshtrace.ir.collective import Collective, Phase
from meshtrace.ir.estimates import Estimate
from meshtrace.ir.finding import Finding
from meshtrace.ir.notation import explain_steps
from meshtrace.ir.selection import Selection
from meshtrace.ir.words import format_mesh, format_ranks

TRACE_FORMAT = 1
GOLDEN_FORMAT = 3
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
    #: In a job, how many optimizer steps these ranks took.
    steps: int | None = None

    def of_step(self, step: int | None = None) -> tuple[Collective, ...]:
        """Return one step's calls.

        The default is the last step, which costs and budgets speak of.
        """
        wanted = self.steps if step is None else step
        if wanted is None:
            return self.collectives
        return tuple(call for call in self.collectives if call.step == wanted)


class BalancedSize(msgspec.Struct, frozen=True):
    """Sizes that come from data, and for which every choice was taken to be made equally often."""

    #: The line that reads the sizes, and the one that makes the choice.
    source: str | None
    chosen_at: str | None

    def __str__(self) -> str:
        return (
            f"the sizes read at {self.source} are a balanced stand-in: in the real job they "
            f"follow the choice at {self.chosen_at}"
        )


class Reached(msgspec.Struct, frozen=True):
    """The last step to which a job's loop was followed, and whether its script then ended."""

    step: int
    ended: bool


class Milestone(msgspec.Struct, frozen=True):
    """Something that a job does only now and then. No ``step`` means in the script's ending."""

    what: Literal["evaluation", "save"]
    step: int | None

    def __str__(self) -> str:
        when = {None: "the end", 0: "the start"}.get(self.step) or f"step {self.step:,}"
        return f"{self.what} at {when}"


class Unreached(msgspec.Struct, frozen=True):
    """An evaluation or a save that the real job makes only in steps which were skipped."""

    what: Literal["evaluation", "save"]
    #: The test that it waits for.
    source: str
    #: The step near which it comes, if that is known.
    step: int | None = None

    def __str__(self) -> str:
        when = f"near step {self.step:,}" if self.step else "in a skipped step"
        return f"the {self.what} at {self.source} comes {when}, and was not run"


class Checkpoint(msgspec.Struct, frozen=True):
    """The save that a restart has loaded: the step before it, and the two lines."""

    step: int
    saved_at: str | None
    loaded_at: str | None

    def __str__(self) -> str:
        return f"saves at {self.saved_at} after step {self.step:,}, and loads at {self.loaded_at}"


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    """All that is known about one program or job. ``str()`` lists its collectives.

    Attributes:
        format: The version of the format in which a trace is saved.
        golden_format: The newest format of golden whose facts it holds; 1 in older files.
        recorded: Whether it is of a block in a real job, before which other calls may have run.
        from_dumps: Whether it is of flight-recorder dumps. It then lists one rank's last calls.
        from_profiles: Whether it is of Kineto profiles, which give sizes only as counts.
        program: The name of the program or job.
        origin: The stem of the program's file, which names the folder of its goldens.
        source: The line that defines the program.
        torch: The version of torch that ran it.
        backend: The compiler whose schedule it shows: ``inductor``, ``aot_eager`` or ``eager``.
            None for an export, a job that compiles nothing, a record and an older file.
        mesh: Axis names to sizes.
        mesh_ranks: The rank at each place of the mesh, if they are not in order.
        traced_ranks: The ranks that were run.
        schedules: The ``collectives`` of each set of ``ranks`` that agree. A rank that failed
            has none.
        findings: The errors and warnings.
        stand_ins: The places where sizes that come from data were made up.
        reached: For a job, the last ``step`` that was followed, and whether the script ``ended``.
        met: The evaluations and saves on the way, each with ``what`` it is and its ``step``.
        stopped_by: Why a job was followed no further, or what cut its loop short.
        skipped_stages: The line of a loop over a few stages of training, not all of which were run.
        unreached: The evaluations and saves that lie in skipped steps: ``what``, its ``source``
            and its ``step``.
        resumed: For a restart, the ``step`` of its checkpoint, ``saved_at`` and ``loaded_at``.
        policy: What the program allows, forbids and budgets, so that a saved trace is judged alike.
        graphs: The compiled graphs; None when they were not kept.
        estimate: Memory and time on some hardware; None unless they were asked for and the ranks
            ran to their end.
        varied: Under ``estimate --vary``, the value that each name had.

    Example:
        >>> trace.program, trace.mesh, trace.world_size, trace.errors
        ('tp_mlp', {'dp': 2, 'tp': 2}, 4, ())
    """

    format: int = TRACE_FORMAT
    golden_format: int = GOLDEN_FORMAT
    recorded: bool = False
    from_dumps: bool = False
    from_profiles: bool = False
    program: str
    origin: str | None = None
    source: str | None = None
    torch: str | None = None
    backend: str | None = None
    mesh: dict[str, int]
    mesh_ranks: tuple[int, ...] | None = None
    traced_ranks: tuple[int, ...]
    schedules: tuple[Schedule, ...]
    findings: tuple[Finding, ...] = ()
    stand_ins: tuple[BalancedSize, ...] = ()
    reached: Reached | None = None
    met: tuple[Milestone, ...] = ()
    stopped_by: str | None = None
    skipped_stages: str | None = None
    unreached: tuple[Unreached, ...] = ()
    resumed: Checkpoint | None = None
    policy: Policy = Policy()
    graphs: tuple[Graph, ...] | None = None
    estimate: Estimate | None = None
    varied: dict[str, str] | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks in the mesh, traced or not."""
        return math.prod(self.mesh.values())

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The axes of the mesh, and then those of a job's other meshes that a collective spans."""
        calls = (call for schedule in self.schedules for call in schedule.collectives)
        return self.mesh | {call.axes[0]: call.layout[0] for call in calls if call.layout}

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings whose severity is ``error``."""
        return tuple(finding for finding in self.findings if finding.severity == "error")

    def with_findings(self, findings: Iterable[Finding]) -> "Trace":
        """Return a copy with more findings."""
        merged = tuple(dict.fromkeys((*self.findings, *findings)))
        return msgspec.structs.replace(self, findings=merged)

    def without_graphs(self) -> "Trace":
        """Return a copy that keeps no graphs."""
        return msgspec.structs.replace(self, graphs=None)

    def collectives(
        self,
        kind: str | None = None,
        axis: str | None = None,
        phase: Phase | None = None,
        module: str | None = None,
        *,
        rank: int | None = None,
        step: int | Literal["all"] | None = None,
    ) -> Selection:
        """Select the collectives of one rank.

        Args:
            kind: Such as ``"all_gather"``.
            axis: A mesh axis that the group spans.
            phase: ``"forward"``, ``"backward"`` or ``"update"``.
            module: A module and all below it; ``*`` stands for one part of a name.
            rank: A traced rank; by default the lowest.
            step: In a job, a step's number, 0 for the set-up, or ``"all"``; by default the last.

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
                steps = range(schedule.steps is None, (schedule.steps or 1) + 1)
                if step not in (None, "all", *steps):
                    raise UsageError(not_one_of("step", step, [*map(str, steps), "all"]))
                calls = schedule.collectives if step == "all" else schedule.of_step(step)
                return Selection(calls, self.axis_sizes, schedule.modules).where(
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
            + f"  backend {self.backend}"
            * bool(self.backend)
        ]
        for schedule in self.schedules:
            if len(self.schedules) > 1:
                lines.append(f"ranks {format_ranks(schedule.ranks)}")
            lines += explain_steps(schedule.collectives, schedule.steps)
        return "\n".join([*lines, *map(str, (*self.stand_ins, *self.findings))])


def merge_schedules(
    by_rank: Mapping[int, tuple[Collective, ...]],
    unfinished: Container[int] = (),
    steps: Mapping[int, int] | None = None,
) -> tuple[Schedule, ...]:
    """Return one schedule for each set of ranks whose collectives are equal in every field."""
    ranks: dict[tuple[tuple[Collective, ...], bool, int | None], list[int]] = {}
    for rank in sorted(by_rank):
        key = (by_rank[rank], rank not in unfinished, (steps or {}).get(rank))
        ranks.setdefault(key, []).append(rank)
    return tuple(
        Schedule(tuple(members), calls, finished, steps=count)
        for (calls, finished, count), members in ranks.items()
    )


def merge_graphs(graphs: Iterable[Graph]) -> tuple[Graph, ...]:
    ranks: dict[Graph, list[int]] = {}
    for graph in graphs:
        ranks.setdefault(msgspec.structs.replace(graph, ranks=()), []).extend(graph.ranks)
    return tuple(
        msgspec.structs.replace(graph, ranks=tuple(sorted(members)))
        for graph, members in ranks.items()
    )
