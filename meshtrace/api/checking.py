"""``meshtrace check``: many workloads against their goldens, and the goldens that none uses."""

import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshtrace.api.reviewing import hold_against_goldens
from meshtrace.api.running import Runner
from meshtrace.api.settings import Settings
from meshtrace.api.targets import Target, defines_programs, find_targets
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.graph_checks.goldens.store import (
    Slot,
    Update,
    orphan_folders,
    python_files,
    unused_goldens,
)
from meshtrace.ir import Trace
from meshtrace.ir.files import write_files
from meshtrace.reports.results import (
    FileChanged,
    GoldensLeftAlone,
    Result,
    Traced,
    UnusedGoldens,
)
from meshtrace.tracing.processes.client import Progress


@dataclass(frozen=True, kw_only=True)
class CheckRequest:
    targets: Sequence[str]
    update: bool = False
    variant: bool = False
    prune: bool = False
    #: The flags that a command must repeat to arrive at the same goldens.
    flags: Sequence[str] = ()


def check_targets(
    request: CheckRequest, settings: Settings, progress: Progress
) -> Iterator[Result]:
    """No file changes unless every workload has run and has no error."""
    targets = find_targets(request.targets)
    checker, failed = _Checker(request, settings), False
    for each in Runner(settings, progress).of_targets(targets):
        try:
            result = each if isinstance(each, MeshtraceError) else checker.check(*each)
        except MeshtraceError as error:
            result = error
        failed |= isinstance(result, MeshtraceError) or bool(result.trace.errors)
        yield result
    if failed:
        yield from [GoldensLeftAlone()] * (request.update or request.prune)
        return
    folders = [Path(name) for name in request.targets if Path(name).is_dir()]
    unused = _unused(settings.golden_dir, targets, folders, checker.claims)
    changes = checker.update.files | dict.fromkeys(unused if request.prune else ())
    write_files(changes)
    yield from (FileChanged(path, is_deleted=text is None) for path, text in changes.items())
    if unused and not request.prune:
        yield UnusedGoldens(unused)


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
        trace = hold_against_goldens(
            trace,
            slot,
            graphs=self.settings.graphs,
            accept=shlex.join(["meshtrace", "check", name, *self.request.flags, "--update"]),
            update=self.update if self.request.update else None,
        )
        return Traced(trace.without_graphs(), "verdict", len(self.update.files) > planned)


def _unused(
    golden_dir: Path, targets: Sequence[Target], folders: Sequence[Path], claimed: Container[str]
) -> list[Path]:
    """Goldens that no workload claims, among those that this run can speak for."""
    whole = {target.path.resolve() for target in targets if target.name is None}

    def has_namesake(target: Target, folder: Path) -> bool:
        """Files of one name share a folder of goldens, so all of them must have been run."""
        return bool(unused_goldens([folder], lambda slot: slot.key in claimed)) and any(
            path.name == target.path.name and path.resolve() not in whole and defines_programs(path)
            for path in python_files([golden_dir.parent, Path()])
        )

    owners = [
        folder
        for target in targets
        if target.name is None and not target.is_saved
        if not has_namesake(target, folder := Slot.of(golden_dir, target.path.stem, "-").folder)
    ]
    if folders:
        owners += orphan_folders(golden_dir, [*folders, golden_dir.parent, Path()])
    return unused_goldens(owners, lambda slot: slot.key in claimed)
