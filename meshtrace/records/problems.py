"""Ranks whose record is missing, or ends too soon."""

from dataclasses import dataclass
from pathlib import Path

from meshtrace.ir import Collective, Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.notation import format_origin
from meshtrace.ir.words import name_ranks


@dataclass(frozen=True, slots=True)
class NoRecord(Problem):
    ranks: tuple[int, ...]
    folder: Path

    code = "rank-failed"

    def finding(self) -> Finding:
        message = f"{name_ranks(self.ranks)} left no record in {self.folder}"
        return Finding.of(self.code, message, ranks=self.ranks)


@dataclass(frozen=True, slots=True)
class CutShort(Problem):
    """Ranks that never left the recorded block, and raised nothing."""

    ranks: tuple[int, ...]
    started: int
    last: Collective | None

    code = "rank-failed"

    def finding(self) -> Finding:
        lines = [f"{name_ranks(self.ranks)} crashed, hung or was stopped inside the recorded block"]
        if last := self.last:
            lines += [
                f"  last started: call {self.started}, {last}",
                f"    {format_origin([last])}",
            ]
        source = last.source if last else None
        return Finding.of(self.code, "\n".join(lines), ranks=self.ranks, source=source)
