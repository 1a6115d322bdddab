"""``resume``: run a job until it has saved, start it again on its files, and compare the two."""

import dataclasses
from collections.abc import Iterator, Sequence

import msgspec

from meshtrace.api import observers
from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import find_targets
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.ir.words import plural
from meshtrace.loop_checks.resume.check import Comparison, has_loaded
from meshtrace.loop_checks.resume.epochs import Hold, most_steps
from meshtrace.loop_checks.resume.facts import ResumeFacts
from meshtrace.machine.files.views import FileChange
from meshtrace.reports.results import Result, Traced
from meshtrace.tracing.assembly import require_steps
from meshtrace.tracing.choosing.chooser import MAX_AUTO_RANKS
from meshtrace.tracing.later.followed import Followed
from meshtrace.tracing.notes import print_note
from meshtrace.tracing.processes.children import Progress
from meshtrace.tracing.reach import with_reach
from meshtrace.tracing.results import Run
from meshtrace.workloads.jobs import UNTIL, Job
from meshtrace.workloads.launchers.commands import parse_command
from meshtrace.workloads.starting import launched
from meshtrace.workloads.workload import Outline

#: Unless told otherwise, a save is waited for as long as the time for following lasts.
_FAR = 1_000_000


@dataclasses.dataclass(frozen=True)
class Resumer(Runner):
    #: The restart's command, if it is not the job's own.
    restart_command: Sequence[str] | None = None

    @property
    def _overlaps(self) -> bool:
        return False

    def _run_once(self, outline: Outline, loader: object) -> Run:
        if outline.command is None:
            raise UsageError(f"resume takes a job, and {outline.plan.name} is a program")
        plan = self._with_gpus(outline.plan)
        restart = outline.command
        if self.restart_command is not None:
            restart = parse_command(self.restart_command, cwd=restart.cwd, env=restart.env)
        until = _FAR if plan.until == UNTIL else plan.until
        first = dataclasses.replace(plan, until=until).watched_by(*observers.SAVING)
        more = most_steps(plan.steps or 0)
        restarts: list[Run] = []

        with launched(outline.command, first, self.progress) as (own, first):

            def start_again(files: Sequence[FileChange], traced: Sequence[int], until: int) -> Run:
                again = dataclasses.replace(plan, until=until).watched_by(*observers.RESTARTING)
                with launched(restart, again, self.progress, files) as (loader, again):
                    is_alike = again.launch.world_size == first.launch.world_size
                    ranks = traced if is_alike else self.settings.ranks
                    supervisor = dataclasses.replace(
                        self._supervisor, ranks=ranks, preview=lambda run, doing: None
                    )
                    return _as_traced(supervisor.run(loader, again))

            def at_hold(
                files: Sequence[FileChange], traced: Sequence[int], hold: Hold
            ) -> int | None:
                if not restarts:
                    restarts.append(start_again(files, traced, more if hold.is_mid_epoch else 0))
                return hold.step + more if _has_loaded(restarts[0]) else None

            is_small = self.settings.ranks == "auto" and first.launch.world_size <= MAX_AUTO_RANKS
            ranks = "all" if is_small and self.restart_command else self.settings.ranks
            supervisor = dataclasses.replace(self._supervisor, ranks=ranks, at_hold=at_hold)
            saving = require_steps(first, supervisor.run(own, first))
            if not (restarts and _has_loaded(restarts[0])):
                if self._reviewed(saving).errors:
                    return saving
                _require_a_save(saving)
                restarts = [start_again(saving.files, saving.trace.traced_ranks, 0)]
        return _compared(saving, restarts[0], has_own_command=self.restart_command is not None)


def _as_traced(restart: Run) -> Run:
    """Forget how a restart's later steps went, since they skip batches and are stopped midway."""
    results = {
        rank: dataclasses.replace(
            own, reports={k: e for k, e in own.reports.items() if k is not Followed}
        )
        for rank, own in restart.results.items()
        if own.was_stopped
    }
    return dataclasses.replace(restart, results={**restart.results, **results}, later_failures={})


def _has_loaded(run: Run) -> bool:
    return has_loaded(run.reports(ResumeFacts))


def _require_a_save(run: Run) -> None:
    saves = (each for own in run.reports(ResumeFacts).values() for each in own.saved.values())
    if any(each.is_for_a_file and each.step for each in saves):
        return
    trace = with_reach(run.trace, run)
    assert trace.reached is not None
    how = "and its ending" if trace.reached.ended else f"({trace.stopped_by or 'no further'})"
    raise UsageError(
        f"{trace.program} never saves a checkpoint in {plural(trace.reached.step, 'step')} {how}, "
        "so there is nothing to resume. Give it the flags that make it save, and save soon."
    )


def _compared(saving: Run, restart: Run, *, has_own_command: bool) -> Run:
    name, first, again = saving.trace.program, *(r.reports(ResumeFacts) for r in (saving, restart))
    if restart.problems and not all(each.code == "ranks-sampled" for each in restart.problems):
        return restart
    if not has_loaded(again):
        saves = (s for own in first.values() for s in own.saved.values() if s.is_for_a_file)
        line = max(saves, key=lambda each: each.step).source
        hint = "" if has_own_command else " If a restart needs a flag, give its command as --with."
        raise UsageError(f"{name} never loads the checkpoint that it saves at {line}.{hint}")
    if not all(each.finished for each in restart.results.values()):
        return restart
    if not all(own.steps for own in again.values()):
        advice = "Have it save before its last step, or give it more steps with --with."
        if cut := max(own.left_after or 0 for own in first.values()):
            advice = (
                f"It had not saved by step {cut:,}, so its loop was taken to its last round. "
                "Make it save sooner."
            )
        raise UsageError(
            f"{name} loads its checkpoint and takes no more steps, so nothing can be compared. "
            + advice
        )
    comparison = Comparison(
        first,
        again,
        is_same_world=saving.trace.world_size == restart.trace.world_size,
        is_whole=len(first) == saving.trace.world_size,
    )
    if all(comparison.checkpoint.step + 1 not in own.steps for own in first.values()):
        print_note(f"{name} takes no step after its save, so only its state is compared")
    elif not all(own.is_as_in_the_job(comparison.checkpoint.step + 1) for own in first.values()):
        print_note(
            f"{name} saves only once its loop is cut short, so its batches and learning rates are "
            "only checked for starting over. To compare them in full, make it save sooner."
        )
    elif not any(own.has_other_batches for own in first.values()):
        print_note(
            f"the batches of {name} are all alike, or are made of stand-ins, so its place in the "
            "data is not compared"
        )
    problems = comparison.problems()
    if obstacle := comparison.obstacle():
        print_note(f"{name} saves within an epoch, and the next one is not compared: {obstacle}")
    trace = msgspec.structs.replace(restart.trace, resumed=comparison.checkpoint)
    return dataclasses.replace(restart, trace=trace).with_problems(*problems)


def resume_target(
    target: str | Job, restart: Sequence[str] | None, settings: Settings, progress: Progress
) -> Iterator[Result]:
    resumer = Resumer(settings, progress, restart_command=restart)
    for each in resumer.of_targets(find_targets([target])):
        yield (
            each
            if isinstance(each, MeshtraceError)
            else Traced(each[1].without_graphs(), "verdict")
        )
