"""Something that a check has to say about a program."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import msgspec

from meshtrace.ir.collective import Collective
from meshtrace.ir.modules import common_module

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
    "not-compared",
    "invalid-call",
    "replicas-diverge",
    "divergent-branch",
    "budget",
    "out-of-memory",
    "wrong-resume",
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
    "other-mesh",
    "unseen-kernel",
    "unseen-pass",
    "value-dependent",
    "untied",
    "dump-wrapped",
    "partly-compared",
    "untrained",
    "same-data",
    "memory-grows",
)
#: These errors can be allowed too, since some jobs let their ranks differ on purpose.
ALLOWABLE_ERRORS = ("replicas-diverge", "divergent-branch", "wrong-resume")


class Problem:
    """What a check has found, as data. It is put into words only once all checks have run."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def code(self) -> str:
            """The code of its finding, which also gives the severity."""

    def finding(self) -> "Finding":
        raise NotImplementedError


class Stuck(msgspec.Struct, frozen=True):
    """Ranks of a hang, and the call that they wait in. Without a call, they never make one."""

    ranks: tuple[int, ...]
    call: Collective | None


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """Something that a check has to say about a program.

    Attributes:
        code: Names the check, such as ``deadlock`` or ``implicit-redistribute``.
        severity: ``error`` or ``warning``.
        ranks: The ranks that it concerns.
        message: The first line stands alone; further lines give the detail.
        source: The user's line, as ``file:line``.
        module: The module that it is about, if it is about one.
        internals: What torch itself said, which ``--verbose`` shows.
        culprits: For a hang in flight-recorder dumps, the ranks that the others wait for.
        stuck: For a hang in a trace, each set of ``ranks`` with the ``call`` that it waits in.

    Example:
        >>> finding = meshtrace.Finding.of("unwaited", "nothing waits for it", ranks=[1, 0])
        >>> finding.severity, finding.ranks, str(finding)
        ('warning', (0, 1), 'unwaited  nothing waits for it')
    """

    code: str
    severity: Literal["error", "warning"]
    ranks: tuple[int, ...] = ()
    message: str
    source: str | None = None
    module: str | None = None
    internals: str | None = None
    culprits: tuple[int, ...] = ()
    stuck: tuple[Stuck, ...] = ()

    @classmethod
    def of(
        cls, code: str, message: str, *, ranks: Iterable[int] = (), source: str | None = None
    ) -> "Finding":
        """Make a finding with its code's usual severity.

        Args:
            code: Names the check. Any code but those of meshtrace's warnings makes an error.
            message: What was found.
            ranks: The ranks that it concerns, in any order.
            source: The user's line, as ``file:line``.
        """
        return cls(
            code=code,
            severity="warning" if code in WARNING_CODES else "error",
            ranks=tuple(sorted(ranks)),
            message=message,
            source=source,
        )

    def __str__(self) -> str:
        return f"{self.code}  {self.message}"


def findings_of(problems: Iterable[Problem]) -> tuple[Finding, ...]:
    """Put problems into words. Those that read alike on several ranks become one finding."""
    return merge_findings(problem.finding() for problem in problems)


def merge_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Join findings that differ only in their ranks."""
    ranks: dict[Finding, set[int]] = {}
    for finding in findings:
        ranks.setdefault(msgspec.structs.replace(finding, ranks=()), set()).update(finding.ranks)
    return tuple(
        msgspec.structs.replace(finding, ranks=tuple(sorted(members)))
        for finding, members in ranks.items()
    )


def merge_modules(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Join findings that differ only in their modules, as those of a model's layers do."""
    modules: dict[Finding, list[str]] = {}
    for finding in findings:
        alike = modules.setdefault(msgspec.structs.replace(finding, module=None), [])
        alike += [] if finding.module is None else [finding.module]
    return tuple(
        msgspec.structs.replace(finding, module=common_module(names) if names else None)
        for finding, names in modules.items()
    )
