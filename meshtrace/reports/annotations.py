"""GitHub's workflow commands, which put a finding on the model's line."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshtrace.ir import ERROR_CODES, WARNING_CODES, Finding, Trace
from meshtrace.ir.words import one_line
from meshtrace.reports import text

#: GitHub shows so many annotations of each severity for a step, and so much of each.
_MAX_OF_A_SEVERITY = 10
_MAX_CHARACTERS = 4096
_CUT = "\n... the rest is in the log"
#: What could not run comes first, then hangs and wrong numbers, and what is merely new comes last.
_LEAST_URGENT = ("budget", "golden-changed", *WARNING_CODES, "golden-missing")
_URGENCY = (None, *(code for code in ERROR_CODES if code not in _LEAST_URGENT), *_LEAST_URGENT)


@dataclass(frozen=True, slots=True)
class Annotation:
    severity: str
    #: None for an error that kept something from running.
    code: str | None
    properties: dict[str, str]
    lines: Sequence[str]

    @classmethod
    def of(cls, finding: Finding, trace: Trace) -> "Annotation":
        title = f"{finding.code} in {trace.program}"
        properties = {**_place([finding.source, trace.source]), "title": title[:255]}
        return cls(finding.severity, finding.code, properties, text.finding_lines(finding, trace))

    def __str__(self) -> str:
        message = "\n".join(map(one_line, self.lines))
        if len(message) > _MAX_CHARACTERS:
            message = message[: _MAX_CHARACTERS - len(_CUT)] + _CUT
        properties = ",".join(f"{key}={_property(value)}" for key, value in self.properties.items())
        return f"::{self.severity} {properties}::{_data(message)}"


def most_useful_first(annotations: Sequence[Annotation]) -> Sequence[Annotation]:
    """Order annotations by their use.

    If GitHub will show them all, they keep the order of the log.
    """
    severities = [each.severity for each in annotations]
    if all(severities.count(each) <= _MAX_OF_A_SEVERITY for each in set(severities)):
        return annotations
    seen: dict[str | None, int] = {}

    def rank(each: Annotation) -> tuple[bool, bool, int, bool]:
        # One of each code comes before a second of any.
        is_repeat = seen.setdefault(each.code, id(each)) != id(each)
        urgency = _URGENCY.index(each.code) if each.code in _URGENCY else 1
        return each.severity != "error", is_repeat, urgency, "file" not in each.properties

    with_line_first = sorted(annotations, key=lambda each: "file" not in each.properties)
    return sorted(with_line_first, key=rank)


def _data(value: str) -> str:
    return value.replace("%", "%25").replace("\n", "%0A")


def _property(value: str) -> str:
    return _data(one_line(value)).replace(":", "%3A").replace(",", "%2C")


def _place(sources: Iterable[str | None]) -> dict[str, str]:
    """Return the first line that is in the repository: GitHub can show no other."""
    root = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    for source in filter(None, sources):
        file, _, line = source.rpartition(":")
        if line.isdigit() and os.path.isfile(file) and root in Path(file).resolve().parents:
            return {"file": Path(file).resolve().relative_to(root).as_posix(), "line": line}
    return {}
