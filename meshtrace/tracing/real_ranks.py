"""Running on gloo ranks, and stopping as soon as their journals show that they disagree."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from meshtrace.errors import UsageError
from meshtrace.ir import Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.finding import Problem, merge_findings
from meshtrace.ir.traces import merge_schedules
from meshtrace.tracing.processes import teams
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.processes.client import Loader
from meshtrace.tracing.processes.supervision import Rank, fence_error, poll
from meshtrace.tracing.runs import RanksFailed, Run, assemble, failed_alike
from meshtrace.worker.packing import Packed, pack
from meshtrace.worker.tasks import (
    CallFunction,
    ForEachSeat,
    LoadPacked,
    MeasureWeights,
    Result,
    TraceRank,
)
from meshtrace.worker.workloads import Outline

#: Inductor on a cold cache can take much of this.
DEFAULT_TIMEOUT = 300.0
_SECONDS_BETWEEN_CHECKS = 0.5


@dataclass(frozen=True)
class RealRanks:
    loader: Loader[Any]
    #: Finds ranks that disagree, in a trace whose ranks may not have finished.
    check_agreement: Callable[[Trace], Sequence[Problem]]
    timeout: float
    progress: Progress

    def require_room(self, outline: Outline, *, with_reference: bool = False) -> None:
        """Builds the program without weights, to learn what it would take with them."""
        teams.require_room(outline.name, outline.mesh)
        view = self.loader.new_team(network=outline.network)
        rank = Rank(self.loader, MeasureWeights(outline.name), view)
        while not rank.done and time.monotonic() - rank.started < self.timeout:
            poll([rank])
            self.progress(f"{outline.name}: estimating its memory")
        rank.child.close()
        if rank.result is not None:
            # Each process builds the whole model before it shards it, and then has gradients.
            each = teams.RANK_BYTES + 2 * rank.result
            needed = each * (outline.world_size + with_reference)
            if needed > (free := teams.free_memory()):
                raise UsageError(
                    f"{outline.name} needs about {format_bytes(needed)} on {outline.world_size} "
                    f"real ranks, and {format_bytes(free)} is free. Use a smaller --mesh, or a "
                    "program that builds a smaller model."
                )

    def perform(self, outline: Outline, task: ForEachSeat[Result]) -> tuple[Run, list[Result]]:
        """The run that the ranks' journals tell of and, if it had no problem, their results."""
        last_check = time.monotonic()

        def disagree(ranks: list[Rank[Result]]) -> bool:
            nonlocal last_check
            if time.monotonic() - last_check < _SECONDS_BETWEEN_CHECKS:
                return False
            problems = self.check_agreement(_trace_so_far(outline, ranks))
            last_check = time.monotonic()
            return bool(problems)

        ranks = teams.run_team(
            self.loader,
            task,
            outline.mesh,
            timeout=self.timeout,
            progress=lambda text: self.progress(f"{outline.name}: {text}"),
            network=outline.network,
            should_stop=disagree,
        )
        trace, failures = _trace_so_far(outline, ranks), teams.failures_of(ranks)
        if error := fence_error(outline.name, failures):
            raise error
        if disagreements := self.check_agreement(trace):
            # gloo answers a mismatch with an abort or an error of its own, which only distract.
            failures = {n: f for n, f in failures.items() if f.kind == "raised" and not f.from_gloo}
        problems = (*disagreements, *failed_alike(failures, trace.source))
        return Run(trace, problems), [] if problems else teams.results_of(ranks)

    def trace(self, outline: Outline) -> Run:
        self.require_room(outline)
        run, results = self.perform(outline, partial(TraceRank, outline.name))
        return run if run.problems else assemble(outline, dict(enumerate(results)), {})


def _trace_so_far(outline: Outline, ranks: Sequence[Rank[Any]]) -> Trace:
    journals = dict(enumerate(rank.journal for rank in ranks))
    schedules = merge_schedules(
        {number: tuple(journal.collectives) for number, journal in journals.items()},
        unfinished={number for number, journal in journals.items() if not journal.finished},
    )
    empty = assemble(outline, {}, {}).trace
    findings = merge_findings(
        msgspec.structs.replace(finding, ranks=(number,))
        for number, journal in journals.items()
        for finding in journal.findings
    )
    return msgspec.structs.replace(
        empty, traced_ranks=tuple(journals), schedules=schedules, findings=findings
    )


def call_on_real_ranks(
    function: Callable[[Any], Result], mesh: Mapping[str, int], timeout: float, progress: Progress
) -> tuple[list[RanksFailed], list[Result]]:
    """The ranks that failed or, if none did, the result of each."""
    name = getattr(function, "__name__", "the function")
    teams.require_room(name, mesh)
    load = LoadPacked(name, pack(function))
    with Loader(
        load, label=name, progress=progress, for_real_ranks=True, is_fenced=False
    ) as loader:
        task: ForEachSeat[Packed[Result]] = partial(CallFunction, name)
        ranks = teams.run_team(loader, task, mesh, timeout=timeout, progress=progress)
    if failed := failed_alike(teams.failures_of(ranks), None):
        return failed, []
    return [], [packed.unpack() for packed in teams.results_of(ranks)]
