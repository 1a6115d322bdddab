"""Run a program on gloo ranks, and stop as soon as their journals show that they disagree."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from meshtrace.errors import UsageError
from meshtrace.ir import Finding, Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.trace import merge_schedules
from meshtrace.tracing.processes import gang
from meshtrace.tracing.processes.client import Job, Progress
from meshtrace.tracing.processes.supervision import Failure, Rank, poll
from meshtrace.tracing.program import Outline
from meshtrace.tracing.tracer import assemble, decode_outcome

#: Judges a trace whose ranks may not have finished.
Referee = Callable[[Trace], Sequence[Finding]]
_REFEREE_INTERVAL = 0.5


def _is_users_error(outcome: object) -> bool:
    raised = isinstance(outcome, Failure) and outcome.text.startswith("raised")
    return raised and "gloo" not in str(outcome).partition("Traceback")[0]


class RealRun:
    def __init__(self, job: Job, referee: Referee, timeout: float, progress: Progress) -> None:
        self.job, self.referee, self.timeout, self.progress = job, referee, timeout, progress

    def require_room(self, outline: Outline, *, with_reference: bool = False) -> None:
        """Builds the program without weights, to learn what it would take with them."""
        gang.require_room(outline.name, outline.mesh, outline.world_size)
        rank = Rank(self.job, "meshtrace.tracing.rank:weigh", outline.name)
        while not rank.done and time.monotonic() - rank.started < self.timeout:
            poll([rank])
            self.progress(f"{outline.name}: estimating its memory")
        rank.child.close()
        if isinstance(rank.outcome, int):
            # Each process builds the whole model before it shards it, and then has gradients.
            each = gang.RANK_BYTES + 2 * rank.outcome
            needed = each * (outline.world_size + with_reference)
            if needed > (free := gang.free_memory()):
                raise UsageError(
                    f"{outline.name} needs about {format_bytes(needed)} on {outline.world_size} "
                    f"real ranks, and {format_bytes(free)} is free. Use a smaller --mesh, or a "
                    "program that builds a smaller model."
                )

    def gang(self, outline: Outline, task: str, *args: Any) -> tuple[Trace, list[Any]]:
        """The trace that the ranks' journals make, and each rank's outcome."""
        last = time.monotonic()

        def so_far(ranks: list[Rank]) -> Trace:
            journals = dict(enumerate(rank.journal for rank in ranks))
            schedules = merge_schedules(
                {number: tuple(journal.collectives) for number, journal in journals.items()},
                unfinished={number for number, journal in journals.items() if not journal.finished},
            )
            base = assemble(outline, {})
            return msgspec.structs.replace(base, traced_ranks=tuple(journals), schedules=schedules)

        def should_stop(ranks: list[Rank]) -> bool:
            nonlocal last
            if time.monotonic() - last < _REFEREE_INTERVAL:
                return False
            verdict = self.referee(so_far(ranks))
            last = time.monotonic()
            return bool(verdict)

        ranks = gang.run_gang(
            self.job,
            task,
            (outline.name, *args),
            world_size=outline.world_size,
            timeout=self.timeout,
            progress=lambda text: self.progress(f"{outline.name}: {text}"),
            should_stop=should_stop,
        )
        trace = so_far(ranks)
        outcomes = [rank.outcome for rank in ranks]
        if verdict := self.referee(trace):
            # gloo answers a mismatch with an abort or an error of its own, which only distract.
            outcomes = [o if _is_users_error(o) else None for o in outcomes]
        failures = assemble(
            outline, {n: o for n, o in enumerate(outcomes) if isinstance(o, Failure)}
        )
        return trace.with_findings([*verdict, *failures.findings]), outcomes

    def trace(self, outline: Outline) -> Trace:
        self.require_room(outline)
        trace, outcomes = self.gang(outline, "meshtrace.tracing.gloo_rank:trace_real_rank")
        if trace.errors:
            return trace
        return assemble(outline, dict(enumerate(map(decode_outcome, outcomes))))
