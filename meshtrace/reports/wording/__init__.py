"""The words for each kind of Problem. Checks give data, and only this package phrases it."""

from collections.abc import Iterable

from meshtrace.ir.finding import Finding, Problem, merge_findings
from meshtrace.reports.wording import (
    agreement,
    dumps,
    goldens,
    lints,
    memory,
    not_compared,
    numbers,
    ranks,
    replicas,
)
from meshtrace.reports.wording.base import word

__all__ = [
    "agreement",
    "dumps",
    "findings_of",
    "goldens",
    "lints",
    "memory",
    "not_compared",
    "numbers",
    "ranks",
    "replicas",
    "word",
]


def findings_of(problems: Iterable[Problem]) -> tuple[Finding, ...]:
    """Problems that read alike on several ranks become one finding."""
    return merge_findings(map(word, problems))
