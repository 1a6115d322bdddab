"""One run of ``meshtrace check`` over many programs."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from meshtrace.api.targets import Target, defines_programs
from meshtrace.errors import UsageError
from meshtrace.graph_checks.review import is_complete
from meshtrace.graph_checks.store import (
    Slot,
    Update,
    check_goldens,
    orphan_folders,
    python_files,
    unused_goldens,
)
from meshtrace.ir import Trace
from meshtrace.ir.files import write_files


@dataclass
class CheckRun:
    golden_dir: Path
    update: bool
    graphs: bool
    variant: bool
    #: The flags that a command must repeat to arrive at the same goldens.
    flags: Sequence[str]
    pending: Update = field(default_factory=Update)
    claims: dict[str, str] = field(default_factory=dict)

    def check(self, target: Target, trace: Trace) -> tuple[Trace, str]:
        """The trace with the findings of its goldens, and a word for how it went."""
        slot = Slot.of(self.golden_dir, trace.origin, trace.program)
        name = target.naming(trace)
        if slot.key in self.claims:
            raise UsageError(
                f"{self.claims[slot.key]} and {name} would share {slot.path()}. Rename one of them."
            )
        self.claims[slot.key] = name
        if self.update:
            planned = len(self.pending.files)
            if not trace.errors:
                self.pending.plan(trace, slot, graphs=self.graphs, variant=self.variant)
            status = "changed" if len(self.pending.files) > planned else "ok"
        else:
            status = "ok"
            if is_complete(trace):
                accept = shlex.join(["meshtrace", "check", name, *self.flags, "--update"])
                found = check_goldens(trace, slot, graphs=self.graphs, accept=accept)
                trace = trace.with_findings(found)
        return trace, "FAILED" if trace.errors else status

    def unused(self, targets: Sequence[Target], folders: Sequence[Path]) -> list[Path]:
        """Goldens that no program claims, among those that this run can speak for."""
        owners = [
            Slot.of(self.golden_dir, target.path.stem, "-").folder
            for target in targets
            if target.name is None and not target.is_saved
            if not self._has_namesake(target, targets)
        ]
        if folders:
            owners += orphan_folders(self.golden_dir, [*folders, self.golden_dir.parent, Path()])
        return unused_goldens(owners, lambda slot: slot.key in self.claims)

    def _has_namesake(self, target: Target, targets: Sequence[Target]) -> bool:
        """Files of one name share a folder of goldens, so all of them must have been run."""
        folder = Slot.of(self.golden_dir, target.path.stem, "-").folder
        if not unused_goldens([folder], lambda slot: slot.key in self.claims):
            return False
        whole = {t.path.resolve() for t in targets if t.name is None}
        return any(
            path.name == target.path.name and path.resolve() not in whole and defines_programs(path)
            for path in python_files([self.golden_dir.parent, Path()])
        )

    def commit(self, prune: Sequence[Path]) -> Iterator[str]:
        changes = {**self.pending.files, **dict.fromkeys(prune)}
        write_files(changes)
        for path, text in changes.items():
            yield f"{'deleted' if text is None else 'wrote'} {path}"
