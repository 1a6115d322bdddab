"""``budget``: one that is broken, and one that cannot be checked."""

from dataclasses import dataclass
from typing import Literal

from meshtrace.ir import Finding
from meshtrace.ir.finding import Problem
from meshtrace.ir.words import plural


@dataclass(frozen=True, slots=True)
class Uncheckable(Problem):
    """A budget or a ``forbid`` that would pass only because it is about something else."""

    rule: str
    because: Literal["no such module", "axis of two meshes"]
    name: str
    source: str | None

    code = "budget"

    def finding(self) -> Finding:
        why = {
            "no such module": f"there is no module {self.name!r}",
            "axis of two meshes": f"the model has a mesh of its own, whose {self.name!r} is not "
            "the program's",
        }[self.because]
        return Finding.of(self.code, f'"{self.rule}" cannot be checked: {why}', source=self.source)


@dataclass(frozen=True, slots=True)
class NoSuchPlace(Problem):
    """A rule that can never apply, since its file or its line does not exist."""

    rule: str
    file: str
    #: How many lines the file has, or None if there is no such file.
    lines: int | None
    nearest: str | None
    source: str | None

    code = "budget"

    def finding(self) -> Finding:
        if self.lines is not None:
            why = f"{self.file} has {plural(self.lines, 'line')}"
        else:
            why = f"there is no file or folder {self.file!r} in the project or on the import path."
            why += f" Did you mean {self.nearest!r}?" if self.nearest else ""
        return Finding.of(self.code, f'"{self.rule}" can never apply: {why}', source=self.source)


@dataclass(frozen=True, slots=True)
class SearchCutShort(Problem):
    """A rule's file was not imported, and there are too many files to tell whether it exists."""

    rule: str
    searched: int
    source: str | None

    code = "budget"

    def finding(self) -> Finding:
        message = (
            f'"{self.rule}" cannot be checked: its file was not imported, and is not among the '
            f"first {plural(self.searched, 'file')}. Give its path from the project's folder."
        )
        return Finding.of(self.code, message, source=self.source)


@dataclass(frozen=True, slots=True)
class BudgetBroken(Problem):
    #: As ``Selection.breaches`` puts it, so that a test's assertion and a finding read alike.
    breach: str
    ranks: tuple[int, ...]
    source: str | None

    code = "budget"

    def finding(self) -> Finding:
        return Finding.of(self.code, self.breach, ranks=self.ranks, source=self.source)
