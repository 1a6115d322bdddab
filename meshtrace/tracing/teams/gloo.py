"""Ranks on gloo. All run at once, and they are all ended as soon as one fails or they disagree."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from meshtrace.errors import UsageError
from meshtrace.ir import Trace
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import format_mesh
from meshtrace.tracing.assembly import assemble
from meshtrace.tracing.failures.problems import failed_alike
from meshtrace.tracing.plans import Plan, RankSpec
from meshtrace.tracing.processes.loaders import Loader
from meshtrace.tracing.processes.ranks import RankProcess, time_out
from meshtrace.tracing.results import RankResult, Run
from meshtrace.tracing.teams.team import RANK_BYTES, Team, free_memory

MAX_RANKS = 64
#: How long to wait for ranks that fail at the same moment.
_SETTLE_SECONDS = 0.3
_SECONDS_BETWEEN_CHECKS = 0.5


class GlooTeam(Team):
    def __init__(
        self,
        loader: Loader,
        plan: Plan,
        timeout: float,
        find_disagreements: Callable[[Trace], Sequence[Problem]],
    ) -> None:
        super().__init__(loader, plan, timeout)
        self._find_disagreements = find_disagreements
        self._started = self._checked = 0.0
        self._first_failure: float | None = None
        self._store = f"{loader.root}/store-{secrets.token_hex(8)}"
        self.refusal = _too_many_ranks(plan)

    @property
    def is_done(self) -> bool:
        return bool(self.refusal or (self.ranks and not self.running))

    def start(self, idle_cores: int, *, is_first: bool) -> int:
        if self.ranks or self.refusal or not is_first:
            return 0
        plan, world = self.plan, self.plan.launch.world_size
        room = (free_memory() // world - RANK_BYTES) // plan.weight_copies
        view = self.loader.new_team(network=plan.network)  # They see each other's files at once.
        for number in range(world):
            spec = RankSpec(
                plan=plan, rank=number, store=self._store, timeout=self.timeout, room=room
            )
            self.ranks[number] = RankProcess(self.loader, spec, view)
        self._started = self._checked = time.monotonic()
        return world

    def update(self) -> None:
        if not self.ranks:
            return
        if self.failures:
            is_over = self._has_settled()
        elif is_over := time.monotonic() - self._started > self.timeout:
            self._time_out()
        elif time.monotonic() - self._checked > _SECONDS_BETWEEN_CHECKS:
            is_over = bool(self._find_disagreements(self._trace_so_far()))
            self._checked = time.monotonic()
        if is_over or not self.running:
            self.close()

    def close(self) -> None:
        super().close()
        Path(self._store).unlink(missing_ok=True)

    def _has_settled(self) -> bool:
        """Return whether the other ranks have had their time to fail too."""
        self._first_failure = self._first_failure or time.monotonic()
        has_culprit = not all(failure.peer_is_gone for failure in self.failures.values())
        return time.monotonic() - self._first_failure > _SETTLE_SECONDS * (1 if has_culprit else 10)

    def _time_out(self) -> None:
        """Blame the ranks that are not waiting for a peer. If all are, blame them all."""
        stuck = list(self.running.values())
        finished = tuple(number for number, rank in self.ranks.items() if rank.done)
        time_out(stuck, self.timeout)
        all_wait = all(rank.was_waiting for rank in stuck)
        for rank in stuck:
            if all_wait and rank.failure:
                rank.failure = dataclasses.replace(rank.failure, all_waited_for=finished)
            elif rank.was_waiting:
                rank.failure = None

    def _trace_so_far(self) -> Trace:
        results = {
            number: RankResult(
                collectives=tuple(rank.journal.collectives),
                findings=tuple(rank.journal.findings),
                finished=rank.journal.finished,
            )
            for number, rank in self.ranks.items()
        }
        return assemble(dataclasses.replace(self.plan, steps=None), results, {}).trace

    def _run(self) -> Run:
        trace, failures = self._trace_so_far(), self.failures
        failures = {n: each for n, each in failures.items() if not each.peer_is_gone} or failures
        if disagreements := self._find_disagreements(trace):
            # gloo answers a mismatch with an abort or an error of its own, which only distract.
            failures = {n: f for n, f in failures.items() if f.kind == "raised" and not f.from_gloo}
        if problems := (*disagreements, *failed_alike(failures, trace.source)):
            return Run(trace, problems)
        # Under DDP's join, a rank that is out of data follows its peers past their last step.
        stopped = {n: each for n, each in self.results.items() if each.was_stopped}
        return Run(assemble(self.plan, stopped or self.results, {}).trace, (), self.results)


def _too_many_ranks(plan: Plan) -> UsageError | None:
    world, most = plan.launch.world_size, min(MAX_RANKS, max(2, free_memory() // RANK_BYTES))
    if world <= most:
        return None
    needs, remedy = "", "Give the command fewer ranks, such as --nproc-per-node 2."
    if plan.mesh is not None:
        smaller = ",".join(f"{axis}={min(size, 2)}" for axis, size in plan.mesh.items())
        needs = f" for the mesh {format_mesh(plan.mesh)}"
        remedy = f"Use a smaller mesh, such as --mesh {smaller}."
    return UsageError(
        f"{plan.name} needs {world:,} real processes{needs}, and this machine has room for "
        f"{most}. {remedy}"
    )
