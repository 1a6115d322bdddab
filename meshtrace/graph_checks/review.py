"""The checks that every trace gets, and which of their warnings count."""

import msgspec

from meshtrace.graph_checks.agreement import check_agreement
from meshtrace.graph_checks.lints import lint
from meshtrace.ir import Finding, Trace
from meshtrace.ir.budget import Budget, Policy
from meshtrace.ir.finding import merge_findings

_NONE = Policy()
#: Worked out afresh for a saved trace, whose policy may have changed since.
_LINTS = (
    "implicit-redistribute",
    "dead-collective",
    "duplicate-collective",
    "unwaited",
    "cpu-fallback",
    "budget",
)


def review(trace: Trace, *, flags: Policy = _NONE, settings: Policy = _NONE) -> Trace:
    """Add our findings. Flags override the program's policy, and that overrides the settings."""
    policy = flags.over(trace.policy.over(settings))
    findings = [finding for finding in trace.findings if finding.code not in _LINTS]
    if not any(finding.code in ("rank-mismatch", "deadlock") for finding in findings):
        findings += check_agreement(trace)
    findings += lint(trace)
    if is_complete(trace):
        findings += merge_findings(
            Finding.of("budget", text, ranks=schedule.ranks, source=source or trace.source)
            for rule in policy.budgets
            for schedule in trace.schedules
            for text, source in trace.collectives(rank=schedule.ranks[0]).breaches(
                Budget.parse(rule)
            )
        )
    kept = (
        msgspec.structs.replace(finding, severity="error")
        if finding.code in policy.forbid
        else finding
        for finding in findings
        if finding.code in policy.forbid or finding.code not in policy.allow
    )
    return msgspec.structs.replace(trace, findings=tuple(dict.fromkeys(kept)))


def is_complete(trace: Trace) -> bool:
    """Whether the schedules are all that the ranks run. Otherwise a diff would only mislead."""
    gaps = ("rank-failed", "rank-timeout", "unknown-collective")
    finished = all(schedule.finished for schedule in trace.schedules)
    return finished and not any(finding.code in gaps for finding in trace.findings)
