"""What ranks send back, and the Run that is made of it. This loads no torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from meshtrace.ir import Collective, Finding, Graph, Trace
from meshtrace.ir.finding import Problem
from meshtrace.machine.files.views import FileChange
from meshtrace.tracing.failures.failure import Failure
from meshtrace.tracing.following.decisions import Decision
from meshtrace.tracing.later.followed import Followed

T = TypeVar("T")


@dataclass
class Hints:
    """What a rank has noticed about which other ranks could differ from it."""

    #: Ranks with shards of other sizes, or in groups of their own.
    other_ranks: list[int] = field(default_factory=list)
    #: The axes along which the user's code asked for its position, and the first line that did.
    axes_read: list[str] = field(default_factory=list)
    rank_read: str | None = None
    #: Groups in which a check needs two traced members, to compare them.
    groups_to_compare: list[tuple[int, ...]] = field(default_factory=list)
    #: Groups that set their members apart, so that one of them must be traced.
    groups_to_join: list[tuple[int, ...]] = field(default_factory=list)
    #: The stages of the first rank's pipeline.
    stages: list[int] = field(default_factory=list)
    #: The tests that go by the rank's number, and the first line with one that is not understood.
    decisions: list[Decision] = field(default_factory=list)
    unsettled: str | None = None


@dataclass(frozen=True, kw_only=True)
class RankResult:
    #: What the script returned, if it ran with no observers. The other fields are then empty.
    value: Any = None
    torch: str | None = None
    backend: str | None = None
    mesh: Mapping[str, int] = field(default_factory=dict)
    mesh_ranks: tuple[int, ...] | None = None
    collectives: tuple[Collective, ...] = ()
    graphs: tuple[Graph, ...] = ()
    findings: tuple[Finding, ...] = ()
    modules: tuple[str, ...] = ()
    disputed_axes: tuple[str, ...] = ()
    #: False if it waited for a peer that would never answer.
    finished: bool = True
    #: Whether it was stopped after its last step, and did not end by itself.
    was_stopped: bool = False
    steps: int = 0
    #: Without any, its steps are its passes through the model, all of which it has kept.
    has_updates: bool = False
    made_a_group: bool = False
    hints: Hints = field(default_factory=Hints)
    #: What its observers have reported, by type.
    reports: Mapping[type, object] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        """Whether its reports hold all that it does in the steps that its peers have run."""
        followed = self.reports.get(Followed)
        return followed.has_ended if isinstance(followed, Followed) else self.finished

    def with_later(self, later: "RankResult | None") -> "RankResult":
        if later is None:
            return self
        reports = {**self.reports, **later.reports}
        return dataclasses.replace(self, findings=later.findings, reports=reports)

    def report(self, kind: type[T]) -> T:
        return cast(T, self.reports[kind])


@dataclass(frozen=True, slots=True)
class Run:
    """A trace, what went wrong while it was made, and each rank's own result."""

    trace: Trace
    problems: tuple[Problem, ...] = ()
    results: Mapping[int, RankResult] = field(default_factory=dict)
    #: How many steps were asked for. Ranks may have run more, to be checked against each other.
    steps: int | None = None
    #: The failures in later steps, also those that are no fault of the job's.
    later_failures: Mapping[int, Failure] = field(default_factory=dict)
    #: Whether the loop was left for lack of time.
    ran_out_of_time: bool = False
    #: What the ranks have written. It lasts as long as their loader.
    files: Sequence[FileChange] = ()

    def with_problems(self, *problems: Problem) -> "Run":
        return dataclasses.replace(self, problems=(*self.problems, *problems))

    def reports(self, kind: type[T]) -> dict[int, T]:
        """Return the reports of one type, for the ranks of the trace that have one."""
        ranks = (rank for rank in self.trace.traced_ranks if rank in self.results)
        return {n: self.results[n].report(kind) for n in ranks if kind in self.results[n].reports}
