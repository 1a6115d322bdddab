"""``meshtrace check``: many workloads against their goldens, and the goldens that none uses."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshtrace.api.reviewing import hold_against_goldens
from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import Target, defines_programs, find_targets
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.graph_checks.goldens.owners import Owner
from meshtrace.graph_checks.goldens.pruning import Survey, python_files
from meshtrace.graph_checks.goldens.store import Slot, Update
from meshtrace.ir import Trace
from meshtrace.ir.files import write_files
from meshtrace.reports.results import (
    DoubtfulGoldens,
    FileChanged,
    GoldensLeftAlone,
    Result,
    Traced,
    UnusedGoldens,
)
from meshtrace.tracing.processes.children import Progress
from meshtrace.workloads.jobs import Job


@dataclass(frozen=True, kw_only=True)
class CheckRequest:
    targets: Sequence[str | Job]
    update: bool = False
    variant: bool = False
    prune: bool = False
    #: The flags that a command must repeat to arrive at the same goldens.
    flags: Sequence[str] = ()


def check_targets(
    request: CheckRequest, settings: Settings, progress: Progress
) -> Iterator[Result]:
    """Check each target against its goldens.

    No file changes unless every workload has run and has no error.
    """
    targets = find_targets(request.targets)
    runner, checker, failed = (
        Runner(settings, progress, keeps_graphs=False),
        _Checker(request, settings),
        False,
    )
    for each in runner.of_targets(targets):
        try:
            result = each if isinstance(each, MeshtraceError) else checker.check(*each)
        except MeshtraceError as error:
            result = error
        failed |= isinstance(result, MeshtraceError) or bool(result.trace.errors)
        yield result
    if failed:
        yield from [GoldensLeftAlone()] * (request.update or request.prune)
        return
    golden_dir = settings.golden_dir
    named = (Path(name) for name in request.targets if isinstance(name, str))
    folders = [path for path in named if path.is_dir()]
    others = (
        Slot.of(golden_dir, target.path.stem, name).key for target, name in runner.passed_over
    )
    in_use = {*checker.claims, *others}
    unused = Survey(
        golden_dir,
        "program",
        [target.path for target in targets if target.name is None and not target.is_saved],
        folders,
        lambda: filter(defines_programs, python_files([*folders, golden_dir.parent, Path()])),
        lambda slot: slot.key in in_use,
    ).unused()
    changes = checker.update.files | dict.fromkeys(unused.gone if request.prune else ())
    write_files(changes)
    yield from (FileChanged(path, is_deleted=text is None) for path, text in changes.items())
    if unused.gone and not request.prune:
        yield UnusedGoldens(unused.gone)
    if unused.doubtful and request.prune:
        yield DoubtfulGoldens(unused.doubtful)


class _Checker:
    def __init__(self, request: CheckRequest, settings: Settings) -> None:
        self.request, self.settings = request, settings
        self.update = Update(variant=request.variant)
        #: The workload that uses each slot, by the slot's key.
        self.claims: dict[str, str] = {}

    def check(self, target: Target, trace: Trace) -> Traced:
        slot = Slot.of(self.settings.golden_dir, trace.origin, trace.program)
        name = f"{target.path}::{trace.program}"
        if slot.key in self.claims:
            raise UsageError(
                f"{self.claims[slot.key]} and {name} would share {slot.path()}. Rename one of them."
            )
        self.claims[slot.key] = name
        planned = len(self.update.files)
        words = [name, *self.request.flags, "--update"]
        owner = Owner("trace" if target.is_saved else "program", target.path)
        if target.job is not None:
            words = [*words[1:], "--", *target.job.command]
            owner = Owner("command", Path(target.job.cwd))
        trace = hold_against_goldens(
            trace,
            slot,
            graphs=self.settings.graphs,
            accept=shlex.join(["meshtrace", "check", *words]),
            update=self.update if self.request.update else None,
            owner=owner,
        )
        is_changed = len(self.update.files) > planned
        is_new = is_changed and not slot.current(None, trace.torch).exists()
        return Traced(trace.without_graphs(), "verdict", is_changed, is_new)
