"""What a command has to show, piece by piece. Each kind of output takes all of these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshtrace.doctor.faults import FaultStatus
from meshtrace.errors import MeshtraceError
from meshtrace.ir import Trace
from meshtrace.ir.estimates import Estimate
from meshtrace.ir.words import plural
from meshtrace.reports.estimate_text import change_lines


@dataclass(frozen=True, slots=True)
class Traced:
    """A trace, and how much of it to show: all, its estimate, a verdict, or only its findings."""

    trace: Trace
    show: Literal["schedule", "estimate", "verdict", "findings"]
    #: Whether its goldens differ, where that is no error: in an update, or in a report.
    is_changed: bool = False
    #: Whether an update writes its first golden.
    is_new: bool = False

    @property
    def has_failed(self) -> bool:
        return bool(self.trace.errors)

    @property
    def verdict(self) -> str:
        if self.trace.errors:
            return "FAILED"
        return "new" if self.is_new else "changed" if self.is_changed else "ok"


@dataclass(frozen=True, slots=True)
class Compared:
    """Several estimates, for one table."""

    traces: Sequence[Trace]
    #: Whether they are ways to run one program, of which one that works is enough.
    are_choices: bool

    @property
    def has_failed(self) -> bool:
        return (all if self.are_choices else any)(trace.errors for trace in self.traces)


class Note:
    """A line or a few for a person, which a program that reads the output has no need of."""

    __slots__ = ()

    def lines(self) -> Iterator[str]:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class FileChanged(Note):
    path: Path
    is_deleted: bool = False

    def lines(self) -> Iterator[str]:
        yield f"{'deleted' if self.is_deleted else 'wrote'} {self.path}"


@dataclass(frozen=True, slots=True)
class UnusedGoldens(Note):
    paths: Sequence[Path]

    def lines(self) -> Iterator[str]:
        yield f"{plural(len(self.paths), 'unused golden')}; --prune deletes them:"
        yield from (f"  {path}" for path in self.paths)


@dataclass(frozen=True, slots=True)
class DoubtfulGoldens(Note):
    paths: Sequence[Path]

    def lines(self) -> Iterator[str]:
        count = plural(len(self.paths), "golden")
        yield f"kept {count} whose program was not found here, and may live elsewhere:"
        yield from (f"  {path}" for path in self.paths)


@dataclass(frozen=True, slots=True)
class Restarted(Note):
    folders: Sequence[Path]

    def lines(self) -> Iterator[str]:
        yield "That is the job's first attempt. It was restarted; to see a later one, merge:"
        yield from (f"  {folder}" for folder in self.folders)


class GoldensLeftAlone(Note):
    def lines(self) -> Iterator[str]:
        yield "No golden was changed, because the run failed."


@dataclass(frozen=True, slots=True)
class EstimateChanged(Note):
    name: str
    old: Estimate
    new: Estimate

    def lines(self) -> Iterator[str]:
        return change_lines(self.name, self.old, self.new)


@dataclass(frozen=True, slots=True)
class Watching(Note):
    files: int

    def lines(self) -> Iterator[str]:
        yield f"watching {plural(self.files, 'file')}; Ctrl-C ends it"


class NoDifference(Note):
    def lines(self) -> Iterator[str]:
        yield "no change"


@dataclass(frozen=True, slots=True)
class TorchSupport(Note):
    meshtrace: str
    torch: str
    warning: str | None

    def lines(self) -> Iterator[str]:
        yield f"meshtrace {self.meshtrace}; {self.warning or f'torch {self.torch} is supported'}"


@dataclass(frozen=True, slots=True)
class Diagnosed(Note):
    diagnosis: FaultStatus

    def lines(self) -> Iterator[str]:
        each = self.diagnosis
        yield f"{each.status:<8}{each.name}: {each.fault}"
        if each.status != "absent":
            yield f"{'':<10}{'use ' * (each.status == 'present')}{each.remedy}"


#: An error among the results concerns one target, and the command goes on with the others.
Result = Traced | Compared | Note | MeshtraceError
