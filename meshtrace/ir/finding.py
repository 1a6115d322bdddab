"""Something that a check has to say about a program."""

from collections.abc import Iterable
from typing import Literal

import msgspec

ERROR_CODES = (
    "golden-changed",
    "golden-missing",
    "unknown-collective",
    "rank-mismatch",
    "deadlock",
    "rank-failed",
    "rank-timeout",
    "wrong-value",
    "wrong-gradient",
    "budget",
)
WARNING_CODES = (
    "graph-break",
    "recompile",
    "ranks-sampled",
    "implicit-redistribute",
    "dead-collective",
    "duplicate-collective",
    "unwaited",
    "wrong-group",
    "mesh-copy",
    "cpu-fallback",
)


class Problem:
    """What a check found, as data. ``reports.wording`` turns each kind into a Finding."""

    __slots__ = ()


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """The first line of ``message`` stands alone; further lines give the detail."""

    code: str
    severity: Literal["error", "warning"]
    ranks: tuple[int, ...] = ()
    message: str
    source: str | None = None

    @classmethod
    def of(
        cls, code: str, message: str, *, ranks: Iterable[int] = (), source: str | None = None
    ) -> "Finding":
        """A finding with its code's usual severity."""
        return cls(
            code=code,
            severity="warning" if code in WARNING_CODES else "error",
            ranks=tuple(sorted(ranks)),
            message=message,
            source=source,
        )

    def __str__(self) -> str:
        return f"{self.code}  {self.message}"


def merge_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Join findings that differ only in their ranks."""
    ranks: dict[Finding, set[int]] = {}
    for finding in findings:
        ranks.setdefault(msgspec.structs.replace(finding, ranks=()), set()).update(finding.ranks)
    return tuple(
        msgspec.structs.replace(finding, ranks=tuple(sorted(members)))
        for finding, members in ranks.items()
    )
