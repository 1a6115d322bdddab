"""Joining what the ranks of one workload sent back."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from meshtrace._torch.frames import source_name
from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem, merge_findings
from meshtrace.ir.layout import GroupMade
from meshtrace.ir.lineage import Lineage
from meshtrace.ir.tape import Tape
from meshtrace.ir.traces import merge_graphs, merge_schedules
from meshtrace.worker.failures import Failure
from meshtrace.worker.tasks import RankTrace
from meshtrace.worker.workloads import Outline, main_backend


@dataclass(frozen=True, slots=True)
class RanksFailed(Problem):
    #: Empty for the single process that runs the reference of ``verify``.
    ranks: tuple[int, ...]
    failure: Failure
    source: str | None


@dataclass(frozen=True, slots=True)
class GroupsDiffer(Problem):
    #: How many calls of ``new_group`` were alike before this one.
    number: int
    #: Each distinct call with the ranks that make it. None stands for making no more.
    calls: Sequence[tuple[GroupMade | None, list[int]]]


@dataclass(frozen=True, slots=True)
class Run:
    """A trace, and what went wrong while it was made."""

    trace: Trace
    problems: tuple[Problem, ...] = ()
    lineages: Mapping[int, Lineage] = field(default_factory=dict)
    tapes: Mapping[int, Tape] = field(default_factory=dict)

    def with_problems(self, *problems: Problem) -> "Run":
        return replace(self, problems=(*self.problems, *problems))


def failed_alike(failures: Mapping[int, Failure], fallback_source: str | None) -> list[RanksFailed]:
    """One problem for each fault, with the failure of the lowest rank that met it."""
    ranks: dict[Hashable, list[int]] = defaultdict(list)
    for number, failure in sorted(failures.items()):
        ranks[failure.fault].append(number)
    problems = []
    for numbers in ranks.values():
        first = failures[numbers[0]]
        if any(failures[number].cause != first.cause for number in numbers):
            first = replace(first, cause=f"{first.cause} (the figures are rank {numbers[0]}'s)")
        problems.append(RanksFailed(tuple(numbers), first, first.source or fallback_source))
    return problems


def assemble(
    outline: Outline, results: Mapping[int, RankTrace], failures: Mapping[int, Failure]
) -> Run:
    source = source_name(outline.file, outline.line)
    seen = dict(sorted(results.items()))
    balanced = {each.chosen_at: each for rank in seen.values() for each in rank.stand_ins}
    trace = Trace(
        program=outline.name,
        origin=outline.origin,
        source=source,
        torch=next((rank.torch for rank in seen.values()), None),
        backend=main_backend(rank.backend for rank in seen.values()),
        mesh=outline.mesh,
        traced_ranks=tuple(sorted({*results, *failures})),
        policy=outline.policy,
        schedules=tuple(
            msgspec.structs.replace(
                schedule,
                modules=seen[schedule.ranks[0]].modules,
                disputed_axes=seen[schedule.ranks[0]].disputed_axes,
            )
            for schedule in merge_schedules(
                {n: rank.collectives for n, rank in seen.items()},
                unfinished={n for n, rank in seen.items() if not rank.finished},
                steps={n: rank.job.steps for n, rank in seen.items() if rank.job},
            )
        ),
        stand_ins=tuple(balanced.values()),
        findings=merge_findings(
            msgspec.structs.replace(finding, ranks=(number,))
            for number, rank in seen.items()
            for finding in rank.findings
        ),
        graphs=merge_graphs(graph for rank in seen.values() for graph in rank.graphs),
    )
    lineages = {number: rank.lineage for number, rank in seen.items() if rank.lineage}
    tapes = {number: rank.tape for number, rank in seen.items() if rank.tape}
    return Run(trace, (*failed_alike(failures, source), *_groups_differ(seen)), lineages, tapes)


def _groups_differ(results: Mapping[int, RankTrace]) -> Iterator[GroupsDiffer]:
    made = (result.groups_made for result in results.values())
    for number, calls in enumerate(itertools.zip_longest(*made)):
        ranks: dict[GroupMade | None, list[int]] = defaultdict(list)
        for (rank, result), call in zip(results.items(), calls, strict=True):
            if call is not None or result.finished:
                ranks[call].append(rank)
        if len({call and call.ranks for call in ranks}) > 1:
            yield GroupsDiffer(number, list(ranks.items()))
            return
